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
    """Sizes are in tokens, and the first three in whole blocks."""

    budget: int
    start: int = 32  # always kept, like the recent ones
    recent: int = 128
    window: int = 8  # the prompt's last queries, which alone score it
    normalised: bool = True  # divide a token's total by the number of queries that could have scored it

    @property
    def most_slots(self) -> int:
        """A cache that reaches this length after its prompt is cut back."""
        return self.budget + BLOCK


def _pooled(mass: NDArray[np.int64]) -> NDArray[np.int64]:
    """The largest of each slot and the next six, so that a token's context is kept with it. Overwrites `mass`."""
    for distance in (1, 2, 3):
        np.maximum(mass[:, :-distance], mass[:, distance:], out=mass[:, :-distance])
    return mass


class Evictor:
    """One sequence's scores and evictions. It outlives a preemption, and then repeats the evictions it has made."""

    def __init__(self, rule: Eviction, prompt_tokens: int, layers: int) -> None:
        self.rule, self._prompt_tokens = rule, prompt_tokens
        self.first_scoring = max(prompt_tokens - rule.window, 0)  # position
        self._scored = self.first_scoring  # the queries before this position are accounted for
        self.peak_slots = max(prompt_tokens, rule.most_slots)
        self._prompt_mass: NDArray[np.int64] | None = None  # pooled only when the whole window is in
        self._totals = np.zeros((layers, blocks_for(self.peak_slots), BLOCK))
        self._starts = np.tile(np.arange(self._totals.shape[1]) * BLOCK, (layers, 1))  # each block's first position
        self._evicted_at: list[int] = []  # positions
        self._dropped: dict[int, NDArray[np.int64]] = {}  # by position: (blocks, layers)

    def next_stop(self, position: int) -> int:
        """The position at which a chunk that starts at this one must end, at the latest."""
        if position < self._prompt_tokens:
            return self._prompt_tokens
        index = bisect.bisect_right(self._evicted_at, position)
        return min([*self._evicted_at[index : index + 1], max(self._scored, position + 1)])

    def scoring(self, cache: SequenceCache, rows: int) -> Scoring | None:
        """What to ask of the pass that adds this many rows."""
        if (window := cache.position + rows - self._scored) <= 0:
            return None
        slots = cache.slots + max(rows, self._prompt_tokens - cache.position)
        return Scoring(np.zeros((cache.layers, blocks_for(slots) * BLOCK), np.int64), window)

    def follow(self, cache: SequenceCache, scoring: Scoring | None) -> None:
        """After each pass: take in its scores, and evict if the time has come."""
        position = cache.position
        if scoring:
            mass = scoring.mass if self._prompt_mass is None else scoring.mass + self._prompt_mass
            self._scored, self._prompt_mass = position, mass if position < self._prompt_tokens else None
            if position >= self._prompt_tokens:
                self._totals[:, : cache.blocks] += _pooled(mass).reshape(cache.layers, -1, BLOCK)
                if cache.slots >= self.rule.most_slots:
                    self._dropped[position] = self._drop_least_attended(cache.slots // BLOCK)
                    self._evicted_at.append(position)
        if position in self._dropped:
            cache.evict(self._dropped[position])

    def _drop_least_attended(self, full_blocks: int) -> NDArray[np.int64]:
        rule, (layers, blocks) = self.rule, self._starts.shape
        candidates = slice(rule.start // BLOCK, full_blocks - rule.recent // BLOCK)
        totals = self._totals[:, candidates]
        if rule.normalised:
            positions = self._starts[:, candidates, None] + np.arange(BLOCK)
            totals = totals / (self._scored - np.maximum(positions, self.first_scoring))
        order = np.argsort(totals.sum(axis=2), axis=1, kind="stable")  # the older block first on a tie
        dropped: NDArray[np.int64] = candidates.start + order[:, : full_blocks - rule.budget // BLOCK]

        kept = np.ones((layers, blocks), bool)
        np.put_along_axis(kept, dropped, False, axis=1)
        totals, starts = self._totals[kept].reshape(layers, -1, BLOCK), self._starts[kept].reshape(layers, -1)
        if starts.shape[1] < blocks_for(rule.most_slots):
            totals = np.pad(totals, ((0, 0), (0, 1), (0, 0)))
            starts = np.column_stack([starts, starts[:, -1] + BLOCK])
        self._totals, self._starts = totals, starts
        return dropped.T
