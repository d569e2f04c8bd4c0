"""The attention mixer: rotary queries and keys, over a paged cache."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from npu_forward.kernels.attention.sealed import Sealed
from npu_forward.kernels.attention.steps import Attention, Span
from npu_forward.kernels.program.steps import Program, Step
from npu_forward.kernels.steps.rotary import Rotary, compute_turns, place_row
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.cache.pages import MAX_ROWS, KvStore, PagePool, SequenceCache, page_bytes
from npu_forward.runtime.device.device import Lease
from npu_forward.runtime.models.decoder.cache_format import check_keys_by_token, head_shape, sealed_format
from npu_forward.runtime.models.decoder.families import describe
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.models.decoder.families.rope import Rope
from npu_forward.runtime.models.decoder.mixer import Chunk, Mixed
from npu_forward.runtime.models.decoder.parts import Parts
from npu_forward.runtime.models.wiring import RowSet, Wired
from npu_forward.runtime.options import LoadOptions


class AttentionMixer:
    def __init__(
        self,
        store: KvStore,
        layers: Sequence[int],
        max_rows: int,
        context: int,
        sparse_threshold: float | None = None,
        threads: int = 1,
    ) -> None:
        """Each of the model's `layers` gets a column of the store, in order. `context` chooses the rope's factors."""
        self._windows, self._layers, self._context = store.windows, list(layers), context
        self.store, pool = store, store.pool
        sealed = Sealed(pool.sealed_as, pool.memory) if pool.sealed_as else None
        plain = (store.open_pool or pool).memory  # a quantised cache keeps its unfinished blocks in a pool of their own
        self._attention = Attention(pool.shape, plain, len(layers), max_rows, sealed, sparse_threshold, threads)
        self._rotaries: dict[Rope, Rotary] = {}
        # For the last attention step of each layer, what builds the scoring steps that go after it.
        self._scoring: dict[Step, Callable[[], list[Step]]] = {}

    def entry(self, parts: Parts, layer: int) -> Wired:
        decoder = parts.decoder
        return parts.wire(f"layers.{layer}.attn_qkv", decoder.hidden_size, sum(decoder.qkv_sizes.values()), parts.rows)

    def mix(self, parts: Parts, layer: int, entry: Wired, results: RowSet) -> Mixed:
        decoder, name = parts.decoder, f"layers.{layer}"
        column = self._layers.index(layer)
        out = parts.wire(f"{name}.attn_out", decoder.qkv_sizes["q"], decoder.hidden_size, results)
        query_norm = parts.norm(f"{name}.q_norm", decoder.head_dim, present=decoder.qk_norm)
        key_norm = parts.norm(f"{name}.k_norm", decoder.head_dim, present=decoder.qk_norm)
        sinks = parts.tensors.vector(f"{name}.sinks", decoder.num_attention_heads) if decoder.sinks else None
        cached = self._attention.layer(column, decoder.attention_scale)
        drops_rows = results is not parts.rows
        work = self._attention.plan(self._windows[column], wanted_only=drops_rows)
        rotary = self._rotary(parts, decoder.rope(layer))
        place = Step(place_row, entry.output, query_norm, key_norm, rotary, cached, over=parts.rows.count)
        attending = self._attention.steps(cached, work, out.input, results.count, sinks)
        self._scoring[attending[-1]] = partial(self._attention.scoring_steps, cached, work, sinks)
        return Mixed([place, *attending, out.launch], out.output, work.origins)

    def opening_steps(self, parts: Parts) -> list[Step]:
        steps = self._attention.planning_steps()
        for rope, rotary in self._rotaries.items():
            frequencies = rope.frequencies(self._context)
            steps.append(
                Step(compute_turns, parts.positions, frequencies, rope.magnitude, rotary, over=parts.rows.count)
            )
        return steps

    def new_state(self) -> SequenceCache:
        return self.store.new_cache()

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            chunk.cache.reserve(len(chunk.tokens))
        spans = []
        for chunk in chunks:
            cache = chunk.cache
            table, sealed_table = cache.tables
            # Past the sparse part, eviction may bring the slots back below its end, so the position decides.
            is_sparse = cache.position < chunk.sparse_end
            span = Span(
                rows=len(chunk.tokens),
                first_slot=cache.slots,
                table=table,
                wanted=chunk.wanted,
                sealed_table=sealed_table,
                sparse_end=chunk.sparse_end if is_sparse else 0,
                scoring=chunk.scoring,
            )
            spans.append(span)
        self._attention.set_spans(spans)

    def end_pass(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            chunk.cache.advance(len(chunk.tokens))

    def with_scores(self, program: Program) -> Program:
        """The same pass, for chunks that ask for scores."""
        steps = []
        for step in program.steps:
            steps.append(step)
            if step in self._scoring:
                steps += self._scoring[step]()
        return Program(steps)

    def _rotary(self, parts: Parts, rope: Rope) -> Rotary:
        if rope not in self._rotaries:
            turns = parts.wiring.buffer(f"turns {len(self._rotaries)}", 2 * rope.pairs, np.float32)
            self._rotaries[rope] = Rotary(turns, rope.pairs)
        return self._rotaries[rope]


def bytes_per_block(pack: Pack, options: LoadOptions) -> int:
    """What one block of tokens takes in a model's KV pool."""
    decoder = describe(pack.manifest.config)
    shape = head_shape(decoder)
    return decoder.num_hidden_layers * page_bytes(shape, sealed_format(options, shape))


def open_attention(
    pack: Pack, decoder: DecoderConfig, lease: Lease, options: LoadOptions, pool_bytes: float
) -> AttentionMixer:
    """For all of a model's layers, with the pool that holds their keys and values."""
    shape = head_shape(decoder)
    sealed_as = sealed_format(options, shape)
    if sealed_as and sealed_as.keys.by_column:
        check_keys_by_token(pack, decoder, bits=4 if sealed_as.keys.nibbles else 8)
    pages = int(pool_bytes // page_bytes(shape, sealed_as))
    store = KvStore(PagePool(shape, pages, sealed_as, lease.device.memory), decoder.windows)
    # Longrope picks its factors by the context that was asked for, so that they do not depend on free memory.
    context = options.ctx_size or decoder.max_position_embeddings
    layers, threads = range(decoder.num_hidden_layers), lease.device.team.threads
    return AttentionMixer(store, layers, MAX_ROWS, context, options.sparse_threshold, threads)
