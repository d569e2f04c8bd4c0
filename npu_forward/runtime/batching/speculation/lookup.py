"""Prompt lookup: guess that a sequence goes on as it did the last time that it ended this way."""

from collections.abc import Sequence

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)


class Lookup:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `str.rfind` does the searching

    def continuation(self, tokens: Sequence[int], count: int) -> tuple[list[int], int]:
        """`count` guesses, or none, and how many of the last tokens matched. `tokens` may only grow."""
        self._text = text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        matched, end = 0, len(text) - 1
        for length in _MATCH_LENGTHS:  # the latest longer match cannot end after the latest shorter one
            found = text.rfind(text[-length:], 0, end)
            if found < 0:
                break
            matched, end = length, found + length
        if not matched:
            return [], 0
        following = list(tokens[end : end + count])
        return (following * count)[:count], matched  # a match near the end is a loop, which may go on
