"""The one forward pass, over a ragged batch of rows from any number of sequences."""

import bisect
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import BLOCK
from npu_forward.kernels.program.buffers import round_up
from npu_forward.kernels.program.steps import Program
from npu_forward.log import logger
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.cache.eviction import Eviction
from npu_forward.runtime.cache.pages import MAX_ROWS
from npu_forward.runtime.device.device import Lease
from npu_forward.runtime.jobs import JobLimits
from npu_forward.runtime.models.decoder.attention import open_attention
from npu_forward.runtime.models.decoder.families import describe
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.runtime.models.decoder.program import DecoderProgram
from npu_forward.runtime.models.wiring import Wiring
from npu_forward.runtime.options import MEGABYTE, LoadOptions


class ForwardPass:
    def __init__(self, pack: Pack, lease: Lease, options: LoadOptions, pool_bytes: float) -> None:
        self.pack, self.lease = pack, lease
        self.decoder = decoder = describe(pack.manifest.config)
        self.layers, self.vocabulary = decoder.num_hidden_layers, decoder.vocab_size
        self._attention = open_attention(pack, decoder, lease, options, pool_bytes)
        self.store, self.pool = self._attention.store, self._attention.store.pool
        self.new_cache = self._attention.new_state
        self.eviction = self._eviction(options.kv_budget)
        self.context, self.max_length = self._lengths(options.ctx_size)
        self.is_sparse = options.sparse_threshold is not None
        self.limits = JobLimits(self.context, self.vocabulary, is_causal=not self.is_sparse)
        mixers = dict.fromkeys(range(self.layers), self._attention)
        self._model = DecoderProgram(pack, decoder, mixers, Wiring(MAX_ROWS))

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """Extend each cache by its chunk, and return the wanted rows' logits, which the next pass overwrites.

        Token ids must be in the vocabulary, and all chunks together at most `MAX_ROWS` long.
        """
        self._model.begin_pass(chunks)
        needs_scores = any(chunk.scoring for chunk in chunks)
        self.lease.run(self._scoring_program if needs_scores else self._model.program)
        self._model.end_pass(chunks)
        return self._model.logits[: sum(chunk.wanted for chunk in chunks)]

    @cached_property
    def _scoring_program(self) -> Program:
        return self._attention.with_scores(self._model.program)

    def _eviction(self, budget: int | None) -> Eviction | None:
        widest = max(self.decoder.windows)
        if budget and budget < widest:
            raise InputError(f"kv_budget must be at least the model's sliding window of {widest} tokens")
        return Eviction(round_up(budget, BLOCK)) if budget else None

    def _lengths(self, asked: int | None) -> tuple[int, int]:
        """The most tokens in a prompt, and the most in a prompt with its answer."""
        longest = self.decoder.rope_parameters.longest_context
        if asked and asked > longest:
            raise InputError(f"ctx_size {asked} is more than the model's context of {longest} tokens")
        wanted = asked or self.decoder.max_position_embeddings
        pages_needed = self.new_cache().pages_needed
        # How many of the lengths from 1 to `wanted` fit in the pool, which is also the longest that does.
        held = bisect.bisect_right(range(1, wanted + 1), self.pool.pages, key=pages_needed)
        if not held:
            needed = pages_needed(1) * self.pool.page_bytes / MEGABYTE
            raise InputError(f"the KV pool is too small for this model; it needs at least {needed:.2f} MB")
        # With eviction an answer can outgrow the pool, provided that the pool holds what eviction keeps.
        outgrows_pool = self.eviction is not None and self.eviction.most_slots <= held
        if held < wanted:
            limited = "a prompt is limited" if outgrows_pool else "the context is cut"
            logger().info(f"{limited} to {held} tokens, which is what the KV pool holds")
        return held, wanted if outgrows_pool else held
