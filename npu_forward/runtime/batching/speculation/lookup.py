"""Prompt lookup: guess that a sequence goes on as it did the last time that it ended this way."""

from collections.abc import Sequence

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)


class Lookup:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `str.rfind` does the searching

    def continuation(self, tokens: Sequence[int], count: int) -> tuple[list[int], int]:
        """`count` guesses, or none, and how many of the last tokens matched. `tokens` may only grow."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        text = self._text
        matched = 0
        end = len(text) - 1  # a match must end before the sequence does
        for length in _MATCH_LENGTHS:
            # A longer match contains a shorter one, so it cannot end later than the last one that was found.
            found = text.rfind(text[-length:], 0, end)
            if found < 0:
                break
            matched, end = length, found + length
        if not matched:
            return [], 0
        following = list(tokens[end : end + count])
        # If too few tokens follow the match, the sequence is in a loop. Guess that it goes round again.
        return (following * count)[:count], matched
