"""The pool of KV pages, and each sequence's tables into it.

A slot holds one token's keys and values, and a block is `BLOCK` slots. A page is one layer's share of a block. In a
quantised cache a block is open while it is held at 16 bits, and sealed once it has been quantised.
"""

import copy
import heapq
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.pages import BLOCK, HeadShape
from npu_forward.kernels.attention.sealed import SealedFormat
from npu_forward.kernels.program.buffers import ceil_div, give_back, zeros
from npu_forward.runtime.cache.budget import MemoryBudget

NO_PAGE = -1
MAX_ROWS = 256  # of one pass
ROLLBACK = 32  # tokens that `SequenceCache.truncate` can always take back
_OPEN_BLOCKS = 3  # that a quantised cache holds at 16 bits during a pass: where it starts, and the last two
_OPEN_POOL_BLOCKS = 384  # enough for every running sequence; only those in use take memory


def blocks_for(slots: int) -> int:
    return ceil_div(slots, BLOCK)


def page_bytes(shape: HeadShape, sealed_as: SealedFormat | None) -> int:
    return shape.kv_heads * (sealed_as or shape).head_bytes


class PagePool:
    """Reference-counted pages. The lowest free page goes first, so memory is taken only as it is needed."""

    def __init__(
        self, shape: HeadShape, pages: int, sealed_as: SealedFormat | None = None, budget: MemoryBudget | None = None
    ) -> None:
        """It has `pages` at most, and fewer while other pools use the `budget`."""
        self.shape, self.pages, self.sealed_as = shape, pages, sealed_as
        self.page_bytes = page_bytes(shape, sealed_as)
        self.memory = zeros((pages, self.page_bytes), np.uint8)
        self.withheld = 0  # pages that stay unused, to pay for the open blocks of quantised caches
        self.resident_bytes = 0
        self.budget = budget or MemoryBudget(pages * self.page_bytes)
        self.budget.pools.add(self)
        self._references = np.zeros(pages, np.int32)
        self._is_resident = np.zeros(pages, bool)
        self._returned: list[int] = []  # a heap of the free pages that have been used before
        self._untouched = 0  # pages from here on have never been used

    @property
    def used(self) -> int:
        return self._untouched - len(self._returned) + self.withheld

    @property
    def used_bytes(self) -> int:
        return self.used * self.page_bytes

    @property
    def free(self) -> int:
        return min(self.pages - self.used, self.budget.free_bytes // self.page_bytes)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise MemoryError("the KV pool is exhausted")
        pages = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        fresh = range(self._untouched, self._untouched + count - len(pages))
        self._untouched = fresh.stop
        pages += fresh
        self._references[pages] = 1
        newly_resident = count - int(self._is_resident[pages].sum())
        if newly_resident:
            self._is_resident[pages] = True
            self.resident_bytes += newly_resident * self.page_bytes
            self.budget.keep_resident_within_limit()
        return pages

    def give_back_free_pages(self) -> None:
        is_idle = (self._is_resident & (self._references == 0))[: self._untouched]
        edges = np.flatnonzero(np.diff(is_idle, prepend=False, append=False))  # where runs of idle pages start and end
        for first, end in itertools.batched(edges.tolist(), 2):
            give_back(self.memory, first * self.page_bytes, end * self.page_bytes)
            self._is_resident[first:end] = False
            self.resident_bytes -= (end - first) * self.page_bytes

    def share(self, pages: NDArray[np.int32]) -> None:
        self._references[pages[pages != NO_PAGE]] += 1

    def is_shared(self, pages: NDArray[np.int32]) -> bool:
        """Whether every one of them has more than one holder."""
        return bool((self._references[pages] > 1).all())

    def release(self, pages: NDArray[np.int32]) -> None:
        pages = pages[pages != NO_PAGE]
        self._references[pages] -= 1
        for page in pages[self._references[pages] == 0].tolist():
            heapq.heappush(self._returned, page)


class SequenceCache:
    """One sequence's keys and values. Each layer has its own column of pages."""

    def __init__(self, pool: PagePool, layers: int, windows: Sequence[int] = ()) -> None:
        """`windows` has each layer's sliding window, or 0."""
        self.pool, self.layers = pool, layers
        self.table = np.full((4, layers), NO_PAGE, np.int32)  # (blocks, layers)
        self.blocks = 0
        self.slots = 0  # filled
        self.position = 0  # of the next token; it runs ahead of `slots` once blocks have been evicted
        # For each size of window, the layers that have it.
        self._sliding = {window: np.flatnonzero(np.equal(windows, window)) for window in set(windows) - {0}}
        self._trimmed = dict.fromkeys(self._sliding, 0)  # by window: the blocks that those layers have given back

    @property
    def tables(self) -> tuple[NDArray[np.int32], NDArray[np.int32] | None]:
        """Of the 16-bit pages, and of the sealed ones if there are any."""
        return self.table, None

    def pages_needed(self, tokens: int) -> int:
        """How many it needs to take in this many more tokens, `MAX_ROWS` or fewer at a time."""
        new_blocks = max(blocks_for(self.slots + tokens) - self.blocks, 0)
        pages = new_blocks * self.layers
        # A sliding layer gives blocks back as it goes, so it grows only to the most that one pass can reach.
        for window, columns in self._sliding.items():
            most_held = blocks_for(window + ROLLBACK + MAX_ROWS) + 1
            held = self.blocks - max(self._trimmed[window], self._stale_blocks(window))
            growth = min(new_blocks, max(most_held - held, 0))
            pages -= (new_blocks - growth) * len(columns)
        return pages

    def reserve(self, tokens: int) -> None:
        self.trim()
        while self.blocks < blocks_for(self.slots + tokens):
            self._append(self.pool.take(self.layers))

    def advance(self, tokens: int) -> None:
        self.slots += tokens
        self.position += tokens

    def trim(self) -> None:
        """Give back the blocks that have slid out of their layers' windows."""
        for window, columns in self._sliding.items():
            trimmed, stale = self._trimmed[window], self._stale_blocks(window)
            if stale > trimmed:
                self.pool.release(self.table[trimmed:stale, columns])
                self.table[trimmed:stale, columns] = NO_PAGE
                self._trimmed[window] = stale

    def adopt(self, pages: NDArray[np.int32]) -> None:
        """Continue with a full block that something else holds too. Shared blocks are never written."""
        self.pool.share(pages)
        self._append(pages)
        self.advance(BLOCK)

    def truncate(self, position: int) -> None:
        """Forget the tokens from `position` on: all of them, or up to `ROLLBACK` below the furthest reached."""
        if position == 0:
            self.release()
            return
        slots = self.slots + position - self.position
        if not self._can_resume_at(slots):
            raise ValueError(f"the cache no longer holds what position {position} needs")
        self.slots, self.position = slots, position
        kept = blocks_for(slots)
        if kept < self.blocks:
            self.pool.release(self.table[kept : self.blocks])
            self.blocks = kept
        self._close_unreachable_blocks()

    def evict(self, dropped: NDArray[np.int64]) -> None:
        """Take out the blocks (count, layers) and close the gaps. Sliding layers lose their oldest instead."""
        count, pages = len(dropped), self.table[: self.blocks]
        kept = np.ones(pages.shape, bool)
        np.put_along_axis(kept, dropped, False, axis=0)
        for window, columns in self._sliding.items():
            kept[:count, columns] = False
            kept[count:, columns] = True
            self._trimmed[window] = max(self._trimmed[window] - count, 0)
        self.pool.release(pages[~kept])
        self.blocks -= count
        self.slots -= count * BLOCK
        kept_by_layer = pages.T[kept.T].reshape(self.layers, -1)
        self.table[: self.blocks] = kept_by_layer.T

    def borrow(self) -> Self:
        """A cache on the same pages, to try tokens on. Release it before this one is extended."""
        other = copy.copy(self)
        other.table = self.table.copy()
        other._trimmed = dict(self._trimmed)
        self.pool.share(self.table[: self.blocks])
        return other

    def release(self) -> None:
        self.pool.release(self.table[: self.blocks])
        self.blocks = self.slots = self.position = 0
        self._trimmed = dict.fromkeys(self._sliding, 0)
        self._close_unreachable_blocks()

    def _stale_blocks(self, window: int) -> int:
        """How many of the first blocks no query can see any more, even after a rollback."""
        return max(self.slots - ROLLBACK - window + 1, 0) // BLOCK

    def _can_resume_at(self, slots: int) -> bool:
        """Whether the sliding layers still hold all that a query in the slot after these would see."""
        return all(max(slots - window + 1, 0) >= trimmed * BLOCK for window, trimmed in self._trimmed.items())

    def _close_unreachable_blocks(self) -> None:
        """Called when the length has changed. Only a quantised cache has open blocks to close."""

    def _append(self, pages: NDArray[np.int32] | list[int]) -> None:
        if self.blocks == len(self.table):
            self.table = np.concatenate([self.table, np.full_like(self.table, NO_PAGE)])
        self.table[self.blocks] = pages
        self.blocks += 1


class QuantisedCache(SequenceCache):
    """`table` has the sealed pages. A block is also open, at 16 bits, while it fills or a rollback can reach it."""

    def __init__(self, pool: PagePool, layers: int, windows: Sequence[int], open_pool: PagePool) -> None:
        super().__init__(pool, layers, windows)
        self._open_pool = open_pool
        self._open_table = self.table.copy()
        self._open: dict[int, NDArray[np.int32]] = {}  # each open block's pages
        # Open blocks count against the main pool: it withholds as many of its pages as they take memory.
        self._price = ceil_div(_OPEN_BLOCKS * layers * open_pool.page_bytes, pool.page_bytes)
        self._paid = 0  # pages that are withheld for this cache so far

    @property
    def tables(self) -> tuple[NDArray[np.int32], NDArray[np.int32] | None]:
        return self._open_table, self.table

    def pages_needed(self, tokens: int) -> int:
        return super().pages_needed(tokens) + self._price - self._paid

    def reserve(self, tokens: int) -> None:
        """For the very next pass, which must have this many tokens."""
        self.pool.withheld += self._price - self._paid
        self._paid = self._price
        super().reserve(tokens)
        if len(self._open_table) < len(self.table):
            self._open_table = np.full_like(self.table, NO_PAGE)
        first, end = self.slots // BLOCK, self.slots + tokens
        for block in range(first, blocks_for(end)):
            if block not in self._open:
                # One layer is done before the next begins, so a block that closes within the pass needs one page.
                stays_open = block >= (end - ROLLBACK) // BLOCK
                pages = self.layers if stays_open else 1
                self._open[block] = np.array(self._open_pool.take(pages), np.int32)
            self._open_table[block] = self._open[block]

    def advance(self, tokens: int) -> None:
        super().advance(tokens)
        self._close_unreachable_blocks()

    def evict(self, dropped: NDArray[np.int64]) -> None:
        super().evict(dropped)
        self._open = {block - len(dropped): pages for block, pages in self._open.items()}

    def borrow(self) -> Self:
        other = super().borrow()
        other._open = dict(self._open)
        other._open_table = self._open_table.copy()
        other._price = other._paid = 0
        for pages in self._open.values():
            self._open_pool.share(pages)
        return other

    def release(self) -> None:
        super().release()
        self.pool.withheld -= self._paid
        self._paid = 0

    def _can_resume_at(self, slots: int) -> bool:
        can_write_there = slots % BLOCK == 0 or slots // BLOCK in self._open  # a sealed block cannot be continued
        return can_write_there and super()._can_resume_at(slots)

    def _close_unreachable_blocks(self) -> None:
        reachable = range((self.slots - ROLLBACK) // BLOCK, self.blocks)
        for block in [block for block in self._open if block not in reachable]:
            self._open_pool.release(self._open.pop(block))


class KvStore:
    """The pools behind a model's attention layers, and the caches on them."""

    def __init__(self, pool: PagePool, windows: Sequence[int]) -> None:
        """`windows` has each layer's sliding window, or 0."""
        self.pool, self.windows = pool, windows
        self.open_pool = PagePool(pool.shape, _OPEN_POOL_BLOCKS * len(windows)) if pool.sealed_as else None

    def new_cache(self) -> SequenceCache:
        if self.open_pool:
            return QuantisedCache(self.pool, len(self.windows), self.windows, self.open_pool)
        return SequenceCache(self.pool, len(self.windows), self.windows)
