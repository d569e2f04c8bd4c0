"""Notices an answer that has fallen into a loop. It looks only at the tokens, so every route ends it alike."""

from collections.abc import Sequence

import numpy as np

_TOKENS_BETWEEN_CHECKS = 64
_LEAST_TOKENS, _LEAST_ROUNDS = 512, 4  # of nothing but repetition
_LONGEST_ROUND = 512


def only_repeats(tokens: Sequence[int], generated: int) -> bool:
    """Whether the last `generated` tokens end in one stretch of text, over and over."""
    if generated < _LEAST_TOKENS or generated % _TOKENS_BETWEEN_CHECKS:
        return False
    backwards = np.array(tokens[-min(generated, _LEAST_ROUNDS * _LONGEST_ROUND) :][::-1])
    periods = 1 + np.flatnonzero(backwards[1 : _LONGEST_ROUND + 1] == backwards[0])
    for period in periods.tolist():
        length = max(_LEAST_TOKENS, _LEAST_ROUNDS * period)
        if length <= len(backwards) and np.array_equal(backwards[period:length], backwards[: length - period]):
            return True
    return False
