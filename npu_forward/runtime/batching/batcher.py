"""Continuous batching: admits requests as the KV pool allows, and moves them all forward one pass at a time."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ContextOverflowError, InputError
from npu_forward.kernels.attention.plan import SPARSE_BLOCK
from npu_forward.runtime.batching.sequence import FinishReason, Request, TokenSequence
from npu_forward.runtime.cache.prefixes import PrefixCache
from npu_forward.runtime.cache.sparse_prefill import whole_blocks
from npu_forward.runtime.models.decoder.attention import Chunk
from npu_forward.runtime.models.decoder.batch_check import check_batch
from npu_forward.runtime.models.decoder.forward import MAX_ROWS, MEGABYTE, ForwardPass
from npu_forward.runtime.options import LoadOptions
from npu_forward.scheduler.batching import share_rows

MAX_RUNNING = 64


class Speculator(Protocol):
    def propose(self, sequences: Sequence[TokenSequence]) -> list[list[int]]:
        """Guesses at each sequence's next tokens, for a pass in which all of them decode."""

    def observe(self, rows: int, seconds: float) -> None:
        """That pass had this many rows and took this long. The sequences have their new tokens."""

    def forget(self, sequence: TokenSequence) -> None: ...


def check_prompt(prompt: Sequence[int], vocabulary: int, context: int) -> None:
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) > context:
        raise ContextOverflowError(len(prompt), context)
    check_ids(prompt, vocabulary)


def check_ids(ids: Sequence[int], vocabulary: int) -> None:
    for token in ids:
        if not 0 <= token < vocabulary:
            raise InputError(f"token id {token} is out of range: the vocabulary has ids 0 to {vocabulary - 1}")


class Batcher:
    def __init__(
        self, forward: ForwardPass, options: LoadOptions, checks: bool = False, speculator: Speculator | None = None
    ) -> None:
        if checks:
            forward.require_causal("NPU_BATCH_CHECK")
        self.forward, self.checks, self.speculator = forward, checks, speculator
        self.waiting: deque[TokenSequence] = deque()
        self.running: list[TokenSequence] = []  # oldest first
        self.preemptions = 0
        pool, megabytes = forward.pool, options.prefix_cache_mb
        pages = pool.pages // 4 if megabytes is None else int(megabytes * MEGABYTE // pool.page_bytes)
        self.prefix_cache = PrefixCache(pool, pages // forward.layers)
        # Sliding layers give their old blocks back, unless the prefix cache holds them: so it gets only its share.
        self._offered_blocks = pages // forward.layers if any(forward.decoder.windows) else forward.max_length

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request) -> TokenSequence:
        forward = self.forward
        check_prompt(request.prompt, forward.vocabulary, forward.context)
        check_ids(list(request.options.logit_bias), forward.vocabulary)
        if request.prompt_logprobs:
            forward.require_causal("prompt logprobs")
        sequence = TokenSequence(request, forward.new_cache(), forward.max_length, forward.eviction, forward.is_sparse)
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
        if not batch:
            return []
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
        while not self.prefix_cache.make_room(pages):
            self._preempt_youngest()

    def _resume(self, sequence: TokenSequence) -> None:
        cache, before = sequence.cache, sequence.cache.position
        self.prefix_cache.resume(sequence.prefix_labels, sequence.first_computed, cache, sequence.chain)
        if (usable := whole_blocks(0, cache.position, sequence.sparse_end)) < cache.position:
            cache.truncate(usable)
            sequence.chain.pop()
        cache.trim()
        if not sequence.generated:
            sequence.cached_tokens += cache.position - before

    def _admit(self) -> None:
        """In order of arrival, while the pool has room for every running sequence's known tokens."""
        while self.waiting and len(self.running) < MAX_RUNNING:
            sequence = self.waiting[0]
            sequence.cached_tokens *= sequence.generated > 0
            self._resume(sequence)
            needed = sum(each.pages_needed for each in [*self.running, sequence])
            if not self.prefix_cache.make_room(needed):
                self._drop_cache(sequence)
                return
            self.running.append(self.waiting.popleft())
            if not sequence.generated:
                sequence.started = time.perf_counter()

    def _next_batch(self) -> dict[TokenSequence, Chunk]:
        """Share out the rows. While the pool cannot hold them, the youngest sequence goes back to wait."""
        while True:
            for sequence in self.running:
                if sequence.pending > 1:
                    self._resume(sequence)  # a neighbour with the same prompt may be ahead
            rows = {sequence: share for sequence, share in zip(self.running, self._shares(), strict=True) if share}
            if self.prefix_cache.make_room(sum(each.cache.pages_needed(share) for each, share in rows.items())):
                return {sequence: self._chunk(sequence, share) for sequence, share in rows.items()}
            self._preempt_youngest()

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

    def _preempt_youngest(self) -> None:
        self.waiting.appendleft(self.running[-1])
        self._unload(self.running[-1])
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
        if cache.position == cache.slots and len(sequence.chain) < self._offered_blocks:  # nothing evicted yet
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
