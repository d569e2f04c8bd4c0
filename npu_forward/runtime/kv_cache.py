"""The pool of KV pages, and each sequence's tables into it."""

import heapq

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.pages import BLOCK, HeadShape
from npu_forward.kernels.buffers import zeros

NO_PAGE = -1


def blocks_for(slots: int) -> int:
    return -(-slots // BLOCK)


class PagePool:
    """Reference-counted pages. The lowest free page goes first, so memory is taken only as it is needed."""

    def __init__(self, shape: HeadShape, pages: int) -> None:
        self.shape, self.pages = shape, pages
        self.memory = zeros((pages, shape.page_bytes), np.uint8)
        self._references = np.zeros(pages, np.int32)
        self._returned: list[int] = []
        self._untouched = 0  # pages from here on have never been used

    @property
    def free(self) -> int:
        return len(self._returned) + self.pages - self._untouched

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise MemoryError("the KV pool is exhausted")
        pages = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        fresh = range(self._untouched, self._untouched + count - len(pages))
        self._untouched = fresh.stop
        pages += fresh
        self._references[pages] = 1
        return pages

    def share(self, pages: NDArray[np.int32]) -> None:
        self._references[pages] += 1

    def is_shared(self, pages: NDArray[np.int32]) -> bool:
        return bool((self._references[pages] > 1).all())

    def release(self, pages: NDArray[np.int32]) -> None:
        pages = pages[pages != NO_PAGE]
        self._references[pages] -= 1
        for page in pages[self._references[pages] == 0].tolist():
            heapq.heappush(self._returned, page)


class SequenceCache:
    """One sequence's keys and values. Each layer has its own column of pages."""

    def __init__(self, pool: PagePool, layers: int) -> None:
        self.pool = pool
        self.table = np.full((4, layers), NO_PAGE, np.int32)  # (blocks, layers)
        self.blocks = 0
        self.slots = 0  # filled
        self.position = 0  # of the next token; it runs ahead of `slots` if blocks have been taken out

    def pages_needed(self, tokens: int) -> int:
        """To hold this many more tokens."""
        return max(blocks_for(self.slots + tokens) - self.blocks, 0) * int(self.table.shape[1])

    def reserve(self, tokens: int) -> None:
        while self.blocks < blocks_for(self.slots + tokens):
            self._append(self.pool.take(self.table.shape[1]))

    def advance(self, tokens: int) -> None:
        self.slots += tokens
        self.position += tokens

    def adopt(self, pages: NDArray[np.int32]) -> None:
        """Continue with a full block that something else holds too. Shared blocks are never written."""
        self.pool.share(pages)
        self._append(pages)
        self.advance(BLOCK)

    def truncate(self, position: int) -> None:
        """Forget the tokens from `position` on."""
        self.advance(position - self.position)
        kept = blocks_for(self.slots)
        if kept < self.blocks:
            self.pool.release(self.table[kept : self.blocks].ravel())
            self.blocks = kept

    def release(self) -> None:
        self.pool.release(self.table[: self.blocks].ravel())
        self.blocks = self.slots = self.position = 0

    def _append(self, pages: NDArray[np.int32] | list[int]) -> None:
        if self.blocks == len(self.table):
            self.table = np.concatenate([self.table, np.full_like(self.table, NO_PAGE)])
        self.table[self.blocks] = pages
        self.blocks += 1
