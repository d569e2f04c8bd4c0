"""Cuts a window's tokens into segments, and decides where the next window starts."""

from itertools import pairwise
from typing import NamedTuple

from npu_forward.runtime.models.whisper.config import FRAME_RATE, FRAMES_PER_POSITION
from npu_forward.runtime.models.whisper.decoding import Attempt
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.speech.transcript import Segment


class Cut(NamedTuple):
    segments: list[Segment]
    following: int  # the frame at which the next window starts
    is_finished: bool  # whether the model says that no speech follows in this window


def cut_window(attempt: Attempt, cursor: int, content: int, vocabulary: Vocabulary) -> Cut:
    """For the window at frame `cursor`, which has `content` frames of the recording."""
    tokens, zero = attempt.tokens, vocabulary.first_timestamp

    def frame(timestamp: int) -> int:
        return cursor + (timestamp - zero) * FRAMES_PER_POSITION

    def segment(piece: list[int], start: int, end: int) -> Segment:
        return Segment(cursor, start / FRAME_RATE, end / FRAME_RATE, vocabulary.decode(piece), piece, *attempt[1:])

    is_finished = len(tokens) > 1 and tokens[-2] < zero <= tokens[-1]
    cuts = [at for at in range(1, len(tokens)) if min(tokens[at - 1 : at + 1]) >= zero]
    if not cuts:
        last = next((token for token in reversed(tokens) if token >= zero), zero)
        end = frame(last) if last > zero else cursor + content
        return Cut([segment(tokens, cursor, end)], cursor + content, is_finished)
    pieces = [tokens[first:end] for first, end in pairwise([0, *cuts, *[len(tokens)] * is_finished])]
    segments = [segment(piece, frame(piece[0]), frame(piece[-1])) for piece in pieces]
    return Cut(segments, cursor + content if is_finished else frame(pieces[-1][-1]), is_finished)


def following_words(cut: Cut, cursor: int) -> int:
    """Where the next window starts once the segments have their words: at the end of the last one."""
    end = round(speech_end(cut.segments) * FRAME_RATE)
    return end if end > cursor and not cut.is_finished else cut.following


def speech_end(segments: list[Segment]) -> float:
    return next((segment.words[-1].end for segment in reversed(segments) if segment.words), segments[-1].end)
