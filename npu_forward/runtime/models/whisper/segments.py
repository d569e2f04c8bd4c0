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
    tokens, is_timestamp = attempt.tokens, vocabulary.is_timestamp
    window_end = cursor + content

    def frame_of(timestamp: int) -> int:
        return cursor + (timestamp - vocabulary.first_timestamp) * FRAMES_PER_POSITION

    def segment_of(piece: list[int], start: int, end: int) -> Segment:
        return Segment(
            seek=cursor,
            start=start / FRAME_RATE,
            end=end / FRAME_RATE,
            text=vocabulary.decode(piece),
            tokens=piece,
            temperature=attempt.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=attempt.no_speech_prob,
        )

    # The last segment was closed, and no other was opened.
    is_finished = len(tokens) > 1 and is_timestamp(tokens[-1]) and not is_timestamp(tokens[-2])
    # One segment ends and the next begins between two timestamps.
    cuts = [at for at in range(1, len(tokens)) if is_timestamp(tokens[at - 1]) and is_timestamp(tokens[at])]
    if not cuts:
        later_timestamps = [token for token in tokens if token > vocabulary.first_timestamp]
        end = frame_of(later_timestamps[-1]) if later_timestamps else window_end
        return Cut([segment_of(tokens, cursor, end)], window_end, is_finished)

    # An unfinished last segment is dropped, and the next window hears it again.
    if is_finished:
        cuts.append(len(tokens))
    pieces = [tokens[first:end] for first, end in pairwise([0, *cuts])]
    segments = [segment_of(piece, frame_of(piece[0]), frame_of(piece[-1])) for piece in pieces]
    following = window_end if is_finished else frame_of(pieces[-1][-1])
    return Cut(segments, following, is_finished)


def following_words(cut: Cut, cursor: int) -> int:
    """Where the next window starts once the segments have their words: at the end of the last one."""
    end = round(speech_end(cut.segments) * FRAME_RATE)
    return end if end > cursor and not cut.is_finished else cut.following


def speech_end(segments: list[Segment]) -> float:
    """When the last word ends, or the last segment if there are no words."""
    for segment in reversed(segments):
        if segment.words:
            return segment.words[-1].end
    return segments[-1].end
