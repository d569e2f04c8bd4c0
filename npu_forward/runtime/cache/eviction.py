"""Eviction by attention score: keeps a sequence's cache within a budget by dropping its least attended blocks."""

import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.pages import BLOCK
from npu_forward.kernels.attention.steps import Scoring
from npu_forward.runtime.cache.pages import SequenceCache, blocks_for


@dataclass(frozen=True)
class Eviction:
    """Sizes are in tokens. `budget`, `start` and `recent` are multiples of `BLOCK`."""

    budget: int
    start: int = 32  # the first tokens, which always stay
    recent: int = 128  # the last ones, which always stay
    window: int = 8  # the prompt's last queries, which alone score it
    normalised: bool = True  # divide a token's total by the number of queries that could have scored it

    @property
    def most_slots(self) -> int:
        """A cache that reaches this length after its prompt is cut back."""
        return self.budget + BLOCK


def _pooled(mass: NDArray[np.int64]) -> NDArray[np.int64]:
    """The largest of each slot and the next six, so that a token's context is kept with it. Overwrites `mass`."""
    for distance in (1, 2, 3):  # these widen the reach to 1, 3 and then 6 slots
        np.maximum(mass[:, :-distance], mass[:, distance:], out=mass[:, :-distance])
    return mass


class Evictor:
    """One sequence's scores and evictions. It outlives a preemption, and then repeats the evictions it has made."""

    def __init__(self, rule: Eviction, prompt_tokens: int, layers: int) -> None:
        self.rule, self._prompt_tokens = rule, prompt_tokens
        self.first_scoring = max(prompt_tokens - rule.window, 0)  # the position of the first query that scores
        self._scored = self.first_scoring  # the queries before this position are accounted for
        self.peak_slots = max(prompt_tokens, rule.most_slots)
        blocks = blocks_for(self.peak_slots)
        # The attention that the prompt's scoring queries have paid so far. It is pooled once all of them are in.
        self._prompt_mass: NDArray[np.int64] | None = None
        self._totals = np.zeros((layers, blocks, BLOCK))  # each slot's score
        self._starts = np.tile(np.arange(blocks) * BLOCK, (layers, 1))  # each block's first position: (layers, blocks)
        self._evicted_at: list[int] = []  # positions, ascending
        self._dropped: dict[int, NDArray[np.int64]] = {}  # at each of those, which blocks went: (count, layers)

    def next_stop(self, position: int) -> int:
        """The position at which a chunk that starts at this one must end, at the latest."""
        if position < self._prompt_tokens:
            return self._prompt_tokens
        # New tokens go one at a time. After a preemption, those already scored go together, up to the next eviction.
        stop = max(self._scored, position + 1)
        next_eviction = bisect.bisect_right(self._evicted_at, position)
        if next_eviction < len(self._evicted_at):
            stop = min(stop, self._evicted_at[next_eviction])
        return stop

    def scoring(self, cache: SequenceCache, rows: int) -> Scoring | None:
        """What to ask of the pass that adds this many rows."""
        window = cache.position + rows - self._scored
        if window <= 0:
            return None
        slots = cache.slots + max(rows, self._prompt_tokens - cache.position)
        return Scoring(np.zeros((cache.layers, blocks_for(slots) * BLOCK), np.int64), window)

    def follow(self, cache: SequenceCache, scoring: Scoring | None) -> None:
        """After each pass: take in its scores, and evict if the time has come."""
        if scoring:
            self._take_scores(cache, scoring.mass)
        if cache.position in self._dropped:  # decided just now, or before a preemption
            cache.evict(self._dropped[cache.position])

    def _take_scores(self, cache: SequenceCache, mass: NDArray[np.int64]) -> None:
        position = self._scored = cache.position
        if self._prompt_mass is not None:
            mass = mass + self._prompt_mass
        if position < self._prompt_tokens:
            self._prompt_mass = mass
            return
        self._prompt_mass = None
        self._totals[:, : cache.blocks] += _pooled(mass).reshape(cache.layers, -1, BLOCK)
        if cache.slots >= self.rule.most_slots:
            dropped = self._least_attended(full_blocks=cache.slots // BLOCK)
            self._forget_blocks(dropped)
            self._dropped[position] = dropped.T
            self._evicted_at.append(position)

    def _least_attended(self, full_blocks: int) -> NDArray[np.int64]:
        """The blocks that must go for the rest to fit the budget: (layers, count)."""
        rule = self.rule
        candidates = slice(rule.start // BLOCK, full_blocks - rule.recent // BLOCK)
        totals = self._totals[:, candidates]
        if rule.normalised:
            positions = self._starts[:, candidates, None] + np.arange(BLOCK)
            queries = self._scored - np.maximum(positions, self.first_scoring)  # that could have scored each slot
            totals = totals / queries
        lowest_first = np.argsort(totals.sum(axis=2), axis=1, kind="stable")  # the older block first on a tie
        surplus = full_blocks - rule.budget // BLOCK
        dropped: NDArray[np.int64] = candidates.start + lowest_first[:, :surplus]
        return dropped

    def _forget_blocks(self, dropped: NDArray[np.int64]) -> None:
        """Close the gaps in the scores, as the cache will in its pages."""
        layers = len(self._starts)
        kept = np.ones(self._starts.shape, bool)
        np.put_along_axis(kept, dropped, False, axis=1)
        totals = self._totals[kept].reshape(layers, -1, BLOCK)
        starts = self._starts[kept].reshape(layers, -1)
        if starts.shape[1] < blocks_for(self.rule.most_slots):  # add the block that fills next
            totals = np.pad(totals, ((0, 0), (0, 1), (0, 0)))
            starts = np.column_stack([starts, starts[:, -1] + BLOCK])
        self._totals, self._starts = totals, starts
