"""Keeps the full blocks of earlier sequences, so that a prompt which starts the same skips that work."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.pages import BLOCK
from npu_forward.runtime.cache.pages import PagePool, SequenceCache

# The serial number of the block before, and this block's tokens. A dict compares both after hashing them.
Key = tuple[int, tuple[int, ...]]
Chain = list[tuple[Key, int]]  # a sequence's blocks so far, each with its serial number


class _Block(NamedTuple):
    serial: int
    pages: NDArray[np.int32]  # one for each layer


def _next_key(tokens: Sequence[int], chain: Chain) -> Key:
    start = len(chain) * BLOCK
    previous_serial = chain[-1][1] if chain else 0
    return previous_serial, tuple(tokens[start : start + BLOCK])


class PrefixCache:
    def __init__(self, pool: PagePool, max_blocks: int) -> None:
        self._pool, self._max_blocks = pool, max_blocks
        self._blocks: OrderedDict[Key, _Block] = OrderedDict()  # least recently used first
        self._serials = itertools.count(1)

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def pages(self) -> int:
        """How many of the pool's pages it holds."""
        if not self._blocks:
            return 0
        any_block = next(iter(self._blocks.values()))
        return len(self._blocks) * len(any_block.pages)

    def resume(self, tokens: Sequence[int], limit: int, cache: SequenceCache, chain: Chain) -> None:
        """Give `cache` the known blocks that follow what it holds, up to `limit` tokens."""
        if cache.position != len(chain) * BLOCK:  # it has computed tokens past its last whole block
            return
        while cache.position + BLOCK <= limit:
            key = _next_key(tokens, chain)
            block = self._blocks.get(key)
            if block is None:
                return
            cache.adopt(block.pages)
            chain.append((key, block.serial))

    def offer(self, tokens: Sequence[int], cache: SequenceCache, chain: Chain) -> None:
        """Keep the blocks that `cache` has filled since the last offer."""
        while self._max_blocks and len(chain) < cache.slots // BLOCK:
            key = _next_key(tokens, chain)
            if key not in self._blocks:
                self._blocks[key] = _Block(next(self._serials), cache.table[len(chain)].copy())
                self._pool.share(self._blocks[key].pages)
            chain.append((key, self._blocks[key].serial))

    def retire(self, chain: Chain) -> None:
        """Mark an ended sequence's blocks as used. Later ones depend on earlier ones, so they will be dropped first."""
        for key, _ in reversed(chain):
            if key in self._blocks:
                self._blocks.move_to_end(key)
        chain.clear()
        if len(self._blocks) > self._max_blocks:
            # Only idle blocks count against the limit. One that a sequence is using costs nothing to keep.
            idle = [key for key, block in self._blocks.items() if not self._pool.is_shared(block.pages)]
            surplus = max(len(idle) - self._max_blocks, 0)
            for key in idle[:surplus]:
                self._drop(key)

    def make_room(self, pages: int) -> bool:
        """Drop blocks that no sequence is using until the pool has this many free pages, if it can."""
        missing = pages - self._pool.free
        if missing <= 0:
            return True
        self.drop_idle(missing)
        return self._pool.free >= pages

    def drop_idle(self, pages: int) -> None:
        """Least recently used first, until this many pages are freed."""
        enough = self._pool.used - pages
        for key, block in list(self._blocks.items()):
            if self._pool.used <= enough:
                return
            if not self._pool.is_shared(block.pages):
                self._drop(key)

    def _drop(self, key: Key) -> None:
        self._pool.release(self._blocks.pop(key).pages)
