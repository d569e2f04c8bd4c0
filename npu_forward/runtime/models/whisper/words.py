"""From the times of tokens to the words of segments, with Whisper's corrections for pauses."""

import statistics
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from npu_forward.runtime.models.whisper.aligner import Alignment
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.speech.transcript import Segment, Word

# Words are looked for in these as substrings, so a lone space, stripped, counts as an opening mark.
_SENTENCE_ENDS = ".。!！?？"  # noqa: RUF001
_OPENING_MARKS = "\"'“¿([{-"
_CLOSING_MARKS = "\"'.。,，!！?？:：”)]}、"  # noqa: RUF001
_LONGEST_TYPICAL = 0.7  # seconds
_OVERHANG = 0.5  # seconds by which an edge word may stick out of its segment


@dataclass
class _Piece:
    word: Word
    tokens: int


def split_words(tokens: Sequence[int], decode: Callable[[Sequence[int]], str], spaced: bool) -> list[tuple[str, int]]:
    """Each word's text, and how many tokens it has. Punctuation marks are still words of their own."""
    words: list[tuple[str, int]] = []
    first = 0
    for end in range(1, len(tokens) + 1):
        run = decode(tokens[first:end])
        if run.endswith("\ufffd") and run + decode(tokens[end:]) != decode(tokens[first:]):
            continue  # the next token has more of this character
        if not (spaced and words) or run.startswith(" ") or run.strip() in string.punctuation:
            words.append((run, end - first))
        else:
            words[-1] = (words[-1][0] + run, words[-1][1] + end - first)
        first = end
    return words


def _timed_pieces(alignment: Alignment, vocabulary: Vocabulary, spaced: bool) -> list[_Piece]:
    words = split_words(alignment.tokens, vocabulary.decode, spaced)
    times, edges = alignment.times, pairwise(accumulate((tokens for _, tokens in words), initial=0))
    return [
        _Piece(Word(text, times[first], times[end], statistics.fmean(alignment.probabilities[first:end])), tokens)
        for (text, tokens), (first, end) in zip(words, edges, strict=True)
    ]


def _trim_around_sentence_ends(words: Sequence[Word], longest: float) -> None:
    """The path gives a pause to the mark before it or to the word after it."""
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
    first, second, longest = words[0], words[min(1, len(words) - 1)], 2 * typical
    is_stretched = first.end - first.start > longest or second.end - first.start > 2 * longest
    if first.end - last_speech > 2 * longest and is_stretched:
        if second is not first and second.end - second.start > longest:
            first.end = second.start = max(second.end / 2, second.end - longest)
        first.start = max(0, first.end - longest)


def _agree_on_edges(segment: Segment, typical: float) -> None:
    first, last = segment.words[0], segment.words[-1]
    if first.start < segment.start - _OVERHANG and segment.start < first.end:
        first.start = max(0, min(first.end - typical, segment.start))
    else:
        segment.start = first.start
    if last.start < segment.end and segment.end + _OVERHANG < last.end:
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
