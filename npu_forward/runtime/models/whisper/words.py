"""From the times of tokens to the words of segments, with Whisper's corrections for pauses."""

import statistics
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from npu_forward.runtime.models.whisper.aligner import Alignment
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.speech.transcript import Segment, Word

# As in openai-whisper, a word is looked for in these as a substring. So a blank word counts as an opening mark.
_SENTENCE_ENDS = ".。!！?？"  # noqa: RUF001
_OPENING_MARKS = "\"'“¿([{-"
_CLOSING_MARKS = "\"'.。,，!！?？:：”)]}、"  # noqa: RUF001
_LONGEST_TYPICAL = 0.7  # seconds; a window's typical word lasts its words' median, but no longer than this
_OVERHANG = 0.5  # seconds by which an edge word may stick out of its segment


@dataclass
class _Piece:
    word: Word
    tokens: int  # how many spell it


def split_words(tokens: Sequence[int], decode: Callable[[Sequence[int]], str], spaced: bool) -> list[tuple[str, int]]:
    """Each word's text, and how many tokens it has. Punctuation marks are still words of their own."""
    words: list[tuple[str, int]] = []
    first = 0
    for end in range(1, len(tokens) + 1):
        run = decode(tokens[first:end])
        ends_inside_character = run.endswith("\ufffd") and run + decode(tokens[end:]) != decode(tokens[first:])
        if ends_inside_character:
            continue
        starts_word = not words or not spaced or run.startswith(" ") or run.strip() in string.punctuation
        if starts_word:
            words.append((run, end - first))
        else:
            text, count = words[-1]
            words[-1] = (text + run, count + end - first)
        first = end
    return words


def _timed_pieces(alignment: Alignment, vocabulary: Vocabulary, spaced: bool) -> list[_Piece]:
    pieces = []
    first = 0
    for text, tokens in split_words(alignment.tokens, vocabulary.decode, spaced):
        end = first + tokens
        probability = statistics.fmean(alignment.probabilities[first:end])
        pieces.append(_Piece(Word(text, alignment.times[first], alignment.times[end], probability), tokens))
        first = end
    return pieces


def _trim_around_sentence_ends(words: Sequence[Word], longest: float) -> None:
    """Alignment counts a pause between sentences as part of the mark before it or of the word after it. Cut it out."""
    for previous, word in pairwise(words):
        if word.end - word.start > longest:
            if word.word in _SENTENCE_ENDS:
                word.end = word.start + longest
            elif previous.word in _SENTENCE_ENDS:
                word.start = word.end - longest


def _join_marks(pieces: Sequence[_Piece]) -> list[_Piece]:
    """A word takes in the marks around it, and keeps its own times."""
    backwards: list[_Piece] = []
    for piece in reversed(pieces):
        text = piece.word.word
        if backwards and text.startswith(" ") and text.strip() in _OPENING_MARKS:
            backwards[-1].word.word = text + backwards[-1].word.word
            backwards[-1].tokens += piece.tokens
        else:
            backwards.append(piece)
    joined: list[_Piece] = []
    for piece in reversed(backwards):
        if joined and piece.word.word in _CLOSING_MARKS and not joined[-1].word.word.endswith(" "):
            joined[-1].word.word += piece.word.word
            joined[-1].tokens += piece.tokens
        else:
            joined.append(piece)
    return joined


def _trim_after_pause(words: Sequence[Word], typical: float, last_speech: float) -> None:
    """A segment's first word or two may have been stretched back over a pause. Cut them to a plausible length."""
    first = words[0]
    second = words[1] if len(words) > 1 else first
    longest = 2 * typical
    follows_pause = first.end - last_speech > 2 * longest
    is_stretched = first.end - first.start > longest or second.end - first.start > 2 * longest
    if follows_pause and is_stretched:
        if second is not first and second.end - second.start > longest:
            first.end = second.start = max(second.end / 2, second.end - longest)
        first.start = max(0, first.end - longest)


def _agree_on_edges(segment: Segment, typical: float) -> None:
    """A segment takes its edges from its words, unless a word sticks far out of it. Then the word is cut."""
    first, last = segment.words[0], segment.words[-1]
    first_sticks_out = first.start < segment.start - _OVERHANG and segment.start < first.end
    if first_sticks_out:
        first.start = max(0, min(first.end - typical, segment.start))
    else:
        segment.start = first.start
    last_sticks_out = last.start < segment.end and segment.end + _OVERHANG < last.end
    if last_sticks_out:
        last.end = max(last.start + typical, segment.end)
    else:
        segment.end = last.end


def add_words(
    segments: Sequence[Segment],
    alignment: Alignment,
    vocabulary: Vocabulary,
    *,
    spaced: bool,
    offset: float,
    last_speech: float,
) -> None:
    """Give a window's segments their words. The window starts at `offset`; earlier speech ended at `last_speech`."""
    pieces = _timed_pieces(alignment, vocabulary, spaced)
    words = [piece.word for piece in pieces]
    durations = [word.end - word.start for word in words if word.end != word.start]
    typical = min(_LONGEST_TYPICAL, statistics.median(durations or [0]))
    _trim_around_sentence_ends(words, 2 * typical)
    for word in words:
        word.start, word.end = round(offset + word.start, 2), round(offset + word.end, 2)
    waiting = iter(_join_marks(pieces))
    for segment in segments:
        tokens = len(vocabulary.text_tokens(segment.tokens))
        while tokens > 0 and (piece := next(waiting, None)):
            segment.words.append(piece.word)
            tokens -= piece.tokens
        if segment.words:
            _trim_after_pause(segment.words, typical, last_speech)
            _agree_on_edges(segment, typical)
            last_speech = segment.end
