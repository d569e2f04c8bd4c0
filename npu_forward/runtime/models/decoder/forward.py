"""The one forward pass, over a ragged batch of rows from any number of sequences."""

import bisect
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import psutil
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import BLOCK, HeadShape
from npu_forward.kernels.program.buffers import round_up
from npu_forward.kernels.program.steps import Program
from npu_forward.log import logger
from npu_forward.machine import available_bytes
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.cache.eviction import Eviction
from npu_forward.runtime.cache.pages import MAX_ROWS as MAX_ROWS
from npu_forward.runtime.cache.pages import PagePool, QuantisedCache, SequenceCache, page_bytes
from npu_forward.runtime.device.launcher import Launcher
from npu_forward.runtime.models.decoder.attention import AttentionLayers, Chunk
from npu_forward.runtime.models.decoder.cache_format import check_keys_by_token, sealed_format
from npu_forward.runtime.models.decoder.families import describe
from npu_forward.runtime.models.decoder.program import DecoderProgram
from npu_forward.runtime.models.wiring import Wiring
from npu_forward.runtime.options import LoadOptions

MEGABYTE = 1 << 20
_OPEN_POOL_BLOCKS = 384  # enough for every running sequence; only those in use take memory


class ForwardPass:
    def __init__(self, pack: Pack, launcher: Launcher, options: LoadOptions, shows_floats: bool = False) -> None:
        self.launcher = launcher
        self.pack = pack
        self.decoder = decoder = describe(pack.manifest.config)
        self.layers, self.vocabulary = decoder.num_hidden_layers, decoder.vocab_size
        self._windows = decoder.windows
        shape = HeadShape.of(decoder.num_attention_heads, decoder.num_key_value_heads, decoder.head_dim)
        pool_bytes = options.kv_pool_mb * MEGABYTE if options.kv_pool_mb else available_bytes() / 2
        if pool_bytes > (installed := psutil.virtual_memory().total):
            raise InputError(f"kv_pool_mb is more than this machine's {installed // MEGABYTE} MB of memory")
        sealed_as = sealed_format(options, shape)
        if sealed_as and sealed_as.keys.by_column:
            check_keys_by_token(pack, decoder, bits=4 if sealed_as.keys.nibbles else 8)
        self.pool = PagePool(shape, int(pool_bytes // page_bytes(shape, sealed_as)), sealed_as)
        self.open_pool = PagePool(shape, _OPEN_POOL_BLOCKS * self.layers) if sealed_as else None
        self.eviction = self._eviction(options.kv_budget)
        self.context, self.max_length = self._limits(options.ctx_size)  # of a prompt, and with its answer
        self.is_sparse = (options.sparse_prefill or 1) < 1
        threshold = options.sparse_prefill if self.is_sparse else None
        self.wiring = Wiring(MAX_ROWS, shows_floats)
        self._attention = AttentionLayers(self.pool, self._windows, MAX_ROWS, self.open_pool, threshold)
        asked = options.ctx_size or decoder.max_position_embeddings  # longrope must not depend on free memory
        self._model = DecoderProgram(pack, decoder, self._attention, self.wiring, asked)

    def new_cache(self) -> SequenceCache:
        if self.open_pool:
            return QuantisedCache(self.pool, self.layers, self._windows, self.open_pool)
        return SequenceCache(self.pool, self.layers, self._windows)

    def require_causal(self, purpose: str) -> None:
        if self.is_sparse:
            raise InputError(f"sparse_prefill is not causal, so it cannot go with {purpose}")

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """Extend each cache by its chunk, and return the wanted rows' logits, which the next pass overwrites.

        Token ids must be in the vocabulary, and all chunks together at most `MAX_ROWS` long.
        """
        model = self._model
        tokens: list[int] = []
        positions: list[int] = []
        for chunk in chunks:
            chunk.cache.reserve(len(chunk.tokens))
            tokens += chunk.tokens
            positions += range(chunk.cache.position, chunk.cache.position + len(chunk.tokens))
        rows, wanted = len(tokens), sum(chunk.wanted for chunk in chunks)
        model.hidden[:rows, : model.embedding.shape[1]] = model.embedding.take(tokens, axis=0)
        model.positions[:rows] = positions
        model.rows.set(rows)
        model.wanted.set(wanted)
        self._attention.set_chunks(chunks)
        self.launcher.run(self._scoring_program if any(chunk.scoring for chunk in chunks) else model.program)
        for chunk in chunks:
            chunk.cache.advance(len(chunk.tokens))
        return model.logits[:wanted]

    @cached_property
    def _scoring_program(self) -> Program:
        return self._attention.with_scores(self._model.program)

    def _eviction(self, budget: int | None) -> Eviction | None:
        if budget and budget < max(self._windows):
            raise InputError(f"kv_budget must be at least the model's sliding window of {max(self._windows)} tokens")
        return Eviction(round_up(budget, BLOCK)) if budget else None

    def _limits(self, asked: int | None) -> tuple[int, int]:
        trained, pages_needed = self.decoder.max_position_embeddings, self.new_cache().pages_needed
        if asked and asked > (longest := self.decoder.rope_parameters.longest_context):
            raise InputError(f"ctx_size {asked} is more than the model's context of {longest} tokens")
        wanted = asked or trained
        held = bisect.bisect_right(range(1, wanted + 1), self.pool.pages, key=pages_needed)
        if not held:
            needed = pages_needed(1) * self.pool.page_bytes / MEGABYTE
            raise InputError(f"the KV pool is too small for this model; it needs at least {needed:.2f} MB")
        runs_on = self.eviction is not None and self.eviction.most_slots <= held
        if held < wanted:
            limited = "a prompt is limited" if runs_on else "the context is cut"
            logger().info(f"{limited} to {held} tokens, which is what the KV pool holds")
        return held, wanted if runs_on else held
