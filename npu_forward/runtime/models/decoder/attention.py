"""The attention mixer: rotary queries and keys, over a paged cache."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from npu_forward.kernels.attention.sealed import Sealed
from npu_forward.kernels.attention.steps import Attention, Span
from npu_forward.kernels.program.steps import Program, Step
from npu_forward.kernels.steps.rotary import Rotary, compute_turns, place_row
from npu_forward.runtime.cache.pages import KvStore
from npu_forward.runtime.models.decoder.families.rope import Rope
from npu_forward.runtime.models.decoder.mixer import Chunk, Mixed
from npu_forward.runtime.models.decoder.parts import Parts
from npu_forward.runtime.models.wiring import RowSet, Wired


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
        pool = store.pool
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

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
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
