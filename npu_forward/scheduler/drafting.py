"""How many guessed tokens are worth verifying, given what passes have cost and how often guesses were right."""

from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

MAX_GUESSES = 15  # with the last real token, one narrow launch
_MAX_ROWS = 128
_MEMORY = 0.97  # of an acceptance rate, per outcome
_PRIOR_WEIGHT = 3
_COST_LIFETIME = 256  # passes after which a cost is measured afresh, since contexts grow and machines change
_UNMEASURED_ROW = 0.04  # the share of a pass that one more row is assumed to add


class Acceptance:
    """How often each kind of guess has lately been right."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, tuple[float, float]] = {}  # right, and all

    def rate(self, kind: Hashable, prior: float) -> float:
        right, total = self._outcomes.get(kind, (0, 0))
        return (right + prior * _PRIOR_WEIGHT) / (total + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, was_right: bool) -> None:
        right, total = self._outcomes.get(kind, (0, 0))
        self._outcomes[kind] = right * _MEMORY + (1 if was_right else 0), total * _MEMORY + 1


class PassCosts:
    """Seconds per pass by its rows: the least of the last three, and a straight line between measured counts."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._measured_at: dict[int, int] = {}  # least recent first
        self._rows: list[int] = []
        self._passes = 0

    def __bool__(self) -> bool:
        return bool(self._rows)

    def record(self, rows: int, seconds: float) -> None:
        self._passes += 1
        self._samples.setdefault(rows, deque(maxlen=3)).append(seconds)
        self._measured_at.pop(rows, None)
        self._measured_at[rows] = self._passes
        stalest = next(iter(self._measured_at))
        if self._passes - self._measured_at[stalest] > _COST_LIFETIME:
            del self._measured_at[stalest], self._samples[stalest]
        self._rows = sorted(self._samples)

    def __call__(self, rows: int) -> float:
        index = bisect_left(self._rows, rows)
        if 0 < index < len(self._rows):
            below, above = self._rows[index - 1], self._rows[index]
            low, high = min(self._samples[below]), min(self._samples[above])
            return low + (high - low) * (rows - below) / (above - below)
        nearest = self._rows[min(index, len(self._rows) - 1)]
        return min(self._samples[nearest]) * (1 + _UNMEASURED_ROW * rows) / (1 + _UNMEASURED_ROW * nearest)


class _Offer(NamedTuple):
    """One guess, for a spare row."""

    reach: float  # the chance that it and all before it are right
    depth: int
    stream: int


def choose_lengths(chances: Sequence[Sequence[float]], cost: PassCosts, spent: float = 0) -> tuple[list[int], float]:
    """How many of each stream's guesses to verify, and the tokens per second that this should bring.

    `chances[s][i]` is the chance that guess i of stream s is right if those before it are. `spent` is the time
    that guessing took. Each spare row goes to the guess most likely to be reached and right, whoever's it is,
    and equal guesses take turns.
    """
    streams = len(chances)
    offers = []
    for stream, chain in enumerate(chances):
        offers += [_Offer(reach, depth, stream) for depth, reach in enumerate(accumulate(chain, mul))]
    offers.sort(key=lambda offer: (-offer.reach, offer.depth, offer.stream))
    spare_rows = max(_MAX_ROWS - streams, 0)
    tokens = float(streams)
    best_rate, best_count = tokens / (cost(streams) + spent), 0
    for count, offer in enumerate(offers[:spare_rows], 1):
        tokens += offer.reach
        rate = tokens / (cost(streams + count) + spent)
        if rate > best_rate:
            best_rate, best_count = rate, count
    lengths = [0] * streams
    for offer in offers[:best_count]:
        lengths[offer.stream] += 1
    return lengths, best_rate


def is_worth_drafting(
    chances: Sequence[Sequence[float]], next_chances: Sequence[float], cost: PassCosts, spent: float, step: float
) -> bool:
    """Whether a further `step` seconds of a draft model pay. `next_chances` is 0 for streams that it leaves out."""
    longer = [[*chain, chance] for chain, chance in zip(chances, next_chances, strict=True)]
    return choose_lengths(longer, cost, spent + step)[1] > choose_lengths(chances, cost, spent)[1]
