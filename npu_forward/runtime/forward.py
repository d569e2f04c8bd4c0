"""The one forward pass, over a ragged batch of rows from any number of sequences."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import BLOCK, HeadShape
from npu_forward.log import logger
from npu_forward.machine import available_bytes
from npu_forward.packs.pack import Pack
from npu_forward.runtime.attention_layers import AttentionLayers, Chunk
from npu_forward.runtime.decoder_program import DecoderProgram
from npu_forward.runtime.families import describe
from npu_forward.runtime.kv_cache import PagePool, SequenceCache
from npu_forward.runtime.launcher import Launcher
from npu_forward.runtime.options import LoadOptions
from npu_forward.runtime.wiring import Wiring

MAX_ROWS = 256
MEGABYTE = 1 << 20


class ForwardPass:
    def __init__(self, pack: Pack, launcher: Launcher, options: LoadOptions, shows_floats: bool = False) -> None:
        self.launcher = launcher
        self.pack = pack
        self.decoder = decoder = describe(pack.manifest.config)
        self.layers, self.vocabulary = decoder.num_hidden_layers, decoder.vocab_size
        shape = HeadShape.of(decoder.num_attention_heads, decoder.num_key_value_heads, decoder.head_dim)
        pool_bytes = options.kv_pool_mb * MEGABYTE if options.kv_pool_mb else available_bytes() / 2
        self.pool = PagePool(shape, int(pool_bytes // shape.page_bytes))
        self.context = self._context(options.ctx_size)
        self.wiring = Wiring(MAX_ROWS, shows_floats)
        self._attention = AttentionLayers(self.pool, decoder.windows, MAX_ROWS)
        self._model = DecoderProgram(pack, decoder, self._attention, self.wiring, self.context)

    def new_cache(self) -> SequenceCache:
        return SequenceCache(self.pool, self.layers)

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
        self.launcher.run(model.program)
        for chunk in chunks:
            chunk.cache.advance(len(chunk.tokens))
        return model.logits[:wanted]

    def _context(self, asked: int | None) -> int:
        trained, held = self.decoder.max_position_embeddings, self.pool.pages // self.layers * BLOCK
        if asked and asked > trained:
            raise InputError(f"ctx_size {asked} is more than the model's context of {trained} tokens")
        if not held:
            needed = self.layers * self.pool.shape.page_bytes / MEGABYTE
            raise InputError(f"the KV pool is too small for this model; it needs at least {needed:.2f} MB")
        if held < (asked or trained):
            logger().info(f"the context is cut to {held} tokens, which is what the KV pool holds")
        return min(asked or trained, held)
