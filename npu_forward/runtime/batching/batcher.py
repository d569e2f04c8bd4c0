"""Continuous batching: admits requests as the KV pool allows, and moves them all forward one pass at a time."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.plan import SPARSE_BLOCK
from npu_forward.runtime.batching.sequence import Constraint, TokenSequence
from npu_forward.runtime.batching.speculation.speculator import Speculator
from npu_forward.runtime.cache.pages import MAX_ROWS
from npu_forward.runtime.cache.prefixes import PrefixCache
from npu_forward.runtime.cache.sparse_prefill import whole_blocks
from npu_forward.runtime.jobs import FinishReason, Job
from npu_forward.runtime.models.decoder.batch_check import check_batch
from npu_forward.runtime.models.decoder.forward import ForwardPass
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.runtime.options import MEGABYTE, LoadOptions
from npu_forward.scheduler.batching import share_rows

MAX_RUNNING = 64


class Batcher:
    def __init__(
        self, forward: ForwardPass, options: LoadOptions, checks: bool = False, speculator: Speculator | None = None
    ) -> None:
        if checks:
            forward.limits.require_causal("NPU_BATCH_CHECK")
        self.forward, self.checks, self.speculator = forward, checks, speculator
        self.waiting: deque[TokenSequence] = deque()
        self.running: list[TokenSequence] = []  # oldest first
        self.preemptions = 0
        pool, megabytes = forward.pool, options.prefix_cache_mb
        pages = pool.pages // 4 if megabytes is None else int(megabytes * MEGABYTE // pool.page_bytes)
        blocks = pages // forward.layers  # a block takes a page in each layer
        self.prefix_cache = PrefixCache(pool, blocks)
        # A layer with a sliding window frees its old blocks, but not those that the prefix cache holds. With such
        # layers, a sequence therefore offers the cache no more blocks than it would keep.
        self._offered_blocks = blocks if any(forward.decoder.windows) else forward.max_length
        pool.budget.tenants.add(self)

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, job: Job, constraint: Constraint | None = None) -> TokenSequence:
        forward = self.forward
        forward.limits.check(job)
        cache = forward.new_cache()
        sequence = TokenSequence(job, cache, forward.max_length, forward.eviction, forward.is_sparse, constraint)
        self.waiting.append(sequence)
        return sequence

    def finish(self, sequence: TokenSequence, reason: FinishReason = "cancelled") -> None:
        """End a sequence, wherever it is. One that has ended keeps its reason."""
        sequence.finish_reason = sequence.finish_reason or reason
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._unload(sequence)

    def step(self) -> list[TokenSequence]:
        """Run one pass, and return the sequences that took part. A failure ends the sequences that it touched."""
        self._admit()
        batch = self._next_batch()
        if not batch and self.waiting:
            self.forward.pool.budget.wait_for_others(self)
        return self._run_batch(batch) if batch else []

    def advance(self) -> bool:
        """A pass for another model's sake, which waits for memory. It admits nothing."""
        if batch := self._next_batch():
            self._run_batch(batch)
        return bool(batch)

    def drop_idle_blocks(self, wanted_bytes: int) -> None:
        self.prefix_cache.drop_idle(math.ceil(wanted_bytes / self.forward.pool.page_bytes))

    def close(self) -> None:
        """End every sequence, and leave the memory to other models."""
        for sequence in [*self.waiting, *self.running]:
            self.finish(sequence)
        self.prefix_cache.drop_idle(self.prefix_cache.pages)
        self.forward.pool.give_back_free_pages()

    def _run_batch(self, batch: dict[TokenSequence, Chunk]) -> list[TokenSequence]:
        sequences = list(batch)
        decoding = all(sequence.pending == 1 and sequence.generated for sequence in sequences)
        speculator = self.speculator if decoding else None
        try:
            if speculator:
                self._add_drafts(batch, speculator.propose(sequences))
            mismatches = check_batch(self.forward, list(batch.values())) if self.checks else [None] * len(batch)
            started = time.perf_counter()
            self._run(batch, mismatches)
            if speculator:
                speculator.observe(sum(len(chunk.tokens) for chunk in batch.values()), time.perf_counter() - started)
        except BaseException as error:
            # An interrupt too leaves the caches out of step with the tokens.
            for sequence in sequences:
                self._unload(sequence)
                if isinstance(error, Exception):
                    sequence.finish_reason, sequence.error = "error", error
                elif not sequence.finish_reason:
                    self.waiting.appendleft(sequence)
            if not isinstance(error, Exception):
                raise
        else:
            for sequence in sequences:
                if sequence.finish_reason:
                    self._unload(sequence)
        return sequences

    def make_room(self, pages: int) -> None:
        """Free pages for work that does not go through `step`, up to one whole context."""
        while not self._find_room(pages):
            if self.running:
                self._preempt(self.running[-1])
            elif not self.forward.pool.budget.wait_for_others(self):
                raise MemoryError("other models hold the memory for KV caches")

    def _find_room(self, pages: int) -> bool:
        """Whether this many pages are free, once idle blocks have made way: this model's first, then others'."""
        pool = self.forward.pool
        if self.prefix_cache.make_room(pages):
            return True
        if pages <= pool.pages - pool.used:
            pool.budget.reclaim(self, pages * pool.page_bytes)
        return pool.free >= pages

    def _resume(self, sequence: TokenSequence) -> None:
        """Skip over the blocks that the prefix cache has for this sequence."""
        cache, before = sequence.cache, sequence.cache.position
        self.prefix_cache.resume(sequence.prefix_labels, sequence.first_computed, cache, sequence.chain)
        usable = whole_blocks(0, cache.position, sequence.sparse_end)
        if usable < cache.position:  # sparse prefill can only go on from the end of one of its own blocks
            cache.truncate(usable)
            sequence.chain.pop()
        cache.trim()
        if not sequence.generated:
            sequence.cached_tokens += cache.position - before

    def _admit(self) -> None:
        """In order of arrival, except that requests with few running answers go before those with many."""
        if not self.waiting:
            return
        places = Counter(sequence.job.owner for sequence in self.running)
        while self.waiting:
            sequence = min(self.waiting, key=lambda each: places[each.job.owner])
            if self._try_to_start(sequence):
                places[sequence.job.owner] += 1
                continue
            greediest = max(reversed(self.running), key=lambda each: places[each.job.owner], default=None)
            if greediest is None:
                return
            lead = places[greediest.job.owner] - places[sequence.job.owner]
            if lead <= 1:  # to hand over a place would only turn the lead round
                return
            self._preempt(greediest)
            places[greediest.job.owner] -= 1

    def _try_to_start(self, sequence: TokenSequence) -> bool:
        """It needs a place, and the pool needs room for every running sequence's known tokens."""
        if len(self.running) >= MAX_RUNNING:
            return False
        if not sequence.generated:  # an earlier attempt may have counted blocks that it then gave back
            sequence.cached_tokens = 0
        self._resume(sequence)
        if not self._find_room(sum(each.pages_needed for each in [*self.running, sequence])):
            self._drop_cache(sequence)
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if not sequence.generated:
            sequence.started = time.perf_counter()
        return True

    def _next_batch(self) -> dict[TokenSequence, Chunk]:
        """Share out the rows. While the pool cannot hold them, the youngest sequence goes back to wait."""
        while True:
            for sequence in self.running:
                if sequence.pending > 1:
                    self._resume(sequence)  # a neighbour with the same prompt may be ahead
            rows = {sequence: share for sequence, share in zip(self.running, self._shares(), strict=True) if share}
            if self._find_room(sum(each.cache.pages_needed(share) for each, share in rows.items())):
                return {sequence: self._chunk(sequence, share) for sequence, share in rows.items()}
            self._preempt(self.running[-1])

    def _shares(self) -> list[int]:
        streaming = any(sequence.generated for sequence in self.running)
        ready = [sequence.ready_rows for sequence in self.running]
        shares = share_rows(ready, MAX_ROWS, streaming)
        if self.forward.is_sparse:
            oldest = next((index for index, rows in enumerate(ready) if rows > 1), None)
            if oldest is not None:  # it must move on, even beside streams that leave it less than a block
                shares[oldest] = max(shares[oldest], min(ready[oldest], SPARSE_BLOCK))
            pairs = zip(self.running, shares, strict=True)
            shares = [whole_blocks(each.cache.position, share, each.sparse_end) for each, share in pairs]
        return shares

    def _preempt(self, sequence: TokenSequence) -> None:
        self.waiting.appendleft(sequence)
        self._unload(sequence)
        self.preemptions += 1

    def _chunk(self, sequence: TokenSequence, rows: int) -> Chunk:
        start = sequence.cache.position
        wanted = max(start + rows - max(sequence.first_wanted, start), 0)
        scoring = sequence.evictor.scoring(sequence.cache, rows) if sequence.evictor else None
        return Chunk(sequence.tokens[start : start + rows], sequence.cache, wanted, sequence.sparse_end, scoring)

    def _add_drafts(self, batch: dict[TokenSequence, Chunk], drafts: list[list[int]]) -> None:
        longer = {
            sequence: chunk._replace(tokens=[*chunk.tokens, *draft], wanted=1 + len(draft))
            for (sequence, chunk), draft in zip(batch.items(), drafts, strict=True)
        }
        if sum(chunk.cache.pages_needed(len(chunk.tokens)) for chunk in longer.values()) <= self.forward.pool.free:
            batch |= longer

    def _run(self, batch: dict[TokenSequence, Chunk], mismatches: Sequence[Exception | None]) -> None:
        logits, end = self.forward.run(list(batch.values())), 0
        for (sequence, chunk), mismatch in zip(batch.items(), mismatches, strict=True):
            first, end = end, end + chunk.wanted
            try:
                if mismatch:
                    raise mismatch
                self._deliver(sequence, chunk, logits[first:end])
            except Exception as error:
                sequence.finish_reason, sequence.error = "error", error

    def _deliver(self, sequence: TokenSequence, chunk: Chunk, logits: NDArray[np.float32]) -> None:
        """A row counts only while each token before it, guessed or not, is the sequence's own."""
        cache = sequence.cache
        position = cache.position - chunk.wanted
        for token, row in zip(chunk.tokens[len(chunk.tokens) - chunk.wanted :], logits, strict=True):
            if sequence.finish_reason or token != sequence.tokens[position]:
                cache.truncate(position)
                break
            sequence.take(row)
            position += 1
        has_every_token = cache.position == cache.slots  # which ends with the first eviction
        if has_every_token and len(sequence.chain) < self._offered_blocks:
            self.prefix_cache.offer(sequence.prefix_labels, cache, sequence.chain)
        cache.trim()
        if sequence.evictor and not sequence.finish_reason:
            sequence.evictor.follow(cache, chunk.scoring)

    def _unload(self, sequence: TokenSequence) -> None:
        self.running.remove(sequence)
        self._drop_cache(sequence)
        if self.speculator:
            self.speculator.forget(sequence)

    def _drop_cache(self, sequence: TokenSequence) -> None:
        sequence.cache.release()
        self.prefix_cache.retire(sequence.chain)
