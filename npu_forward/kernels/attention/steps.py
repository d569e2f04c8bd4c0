"""The buffers of a pass's attention, and the steps that use them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.kernel import LogitTap, attend, finish_row, join_pieces
from npu_forward.kernels.attention.pages import SPAN, HeadShape, Layer, Rows
from npu_forward.kernels.attention.plan import ITEM, RESULT, SPARE_STATES, SPARSE_BLOCK, WorkList, plan_items
from npu_forward.kernels.attention.scores import SHARES, add_scores, note_totals
from npu_forward.kernels.attention.sealed import Sealed, seal
from npu_forward.kernels.attention.sparse import MAX_SLOTS, Selection, attend_sparsely
from npu_forward.kernels.attention.tiles import TILE
from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.steps import Count, Step, count
from npu_forward.kernels.steps.projection import Input
from npu_forward.kernels.vector.lanes import LOG2_E
from npu_forward.kernels.vector.types import LANES


class Scoring(NamedTuple):
    """Asks for the attention that a span's last queries give each slot, summed over them and over the heads."""

    mass: NDArray[np.int64]  # (layers, slots in whole blocks), added to in units of 1 / `scores.CERTAINTY`
    window: int = 1  # how many of the last queries, at most


class Span(NamedTuple):
    """One sequence's consecutive rows in a pass."""

    rows: int
    first_slot: int
    table: NDArray[np.int32]  # (blocks, layers) numbers of 16-bit pages, which must cover the new slots
    wanted: int  # how many of the last rows go on to the logits
    keys: int = 0  # 0 for causal attention; otherwise every row sees this many slots
    # A quantised cache has its full blocks in these pages, and `table` then only has to cover the new slots.
    sealed_table: NDArray[np.int32] | None = None
    sparse_end: int = 0  # rows in slots before this one come in whole `SPARSE_BLOCK`s, and attend sparsely
    scoring: Scoring | None = None


def _span_columns(span: Span, first_row: int) -> tuple[int, ...]:
    """A row of `Rows.spans`."""
    table = span.table.ctypes.data
    sealed_table = 0 if span.sealed_table is None else span.sealed_table.ctypes.data
    scored = mass = mass_slots = 0
    if span.scoring:
        scored = min(span.scoring.window, span.rows)
        mass, mass_slots = span.scoring.mass.ctypes.data, span.scoring.mass.shape[1]
    return (
        first_row,
        span.rows,
        span.first_slot,
        table,
        span.wanted,
        span.keys,
        sealed_table,
        span.sparse_end,
        scored,
        mass,
        mass_slots,
    )


def _in_base_2(sinks: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
    return None if sinks is None else sinks * np.float32(LOG2_E)


class Attention:
    """Serves every layer whose sequences have the same slots. Call `set_spans` before each pass."""

    def __init__(
        self,
        shape: HeadShape,
        pool: NDArray[np.uint8],
        layers: int,
        max_rows: int,
        sealed: Sealed | None = None,
        sparse_threshold: float | None = None,
        threads: int = 1,
    ) -> None:
        """`threads` is how many the work is cut for. Any number can run it, with the same result."""
        self.shape = shape
        self._pool, self._sealed = pool, sealed
        self._layers, self._max_rows, self._threads = layers, max_rows, threads
        capacity = max_rows * shape.group + TILE  # the last tile may read past the last query
        self._rows = Rows(
            spans=zeros((max_rows, SPAN), np.int64),
            span_of=zeros(max_rows, np.int64),
            queries=zeros((shape.kv_heads, capacity, shape.padded_size), np.int16),
            query_scales=zeros((shape.kv_heads, capacity), np.float32),
            capacity=capacity,
        )
        self._span_count, self._row_count = count(), count()
        self._heads = shape.kv_heads * shape.group
        self._states = zeros((max_rows + SPARE_STATES, self._heads, shape.padded_size + LANES), np.float32)
        self._plans: dict[tuple[int, bool], WorkList] = {}
        self.selection = None
        if sparse_threshold is not None:
            kept = zeros((max_rows // SPARSE_BLOCK, self._heads, MAX_SLOTS // SPARSE_BLOCK), np.uint8)
            self.selection = Selection(float(sparse_threshold), kept)

    def set_spans(self, spans: Sequence[Span]) -> None:
        first_row = 0
        for index, span in enumerate(spans):
            self._rows.spans[index] = _span_columns(span, first_row)
            first_row += span.rows
        self._span_count[0], self._row_count[0] = len(spans), first_row

    def layer(self, index: int, logit_scale: float) -> Layer:
        """What `store.put_query` and `store.put_key_value` write through."""
        return Layer(self.shape, self._rows, self._pool, index, self._layers, logit_scale * LOG2_E)

    def plan(self, window: int = 0, wanted_only: bool = False) -> WorkList:
        """Layers with the same window and the same rows share a plan, which is made once for each pass."""
        if (window, wanted_only) not in self._plans:
            self._plans[window, wanted_only] = WorkList(
                window,
                wanted_only,
                item_count=count(),
                items=zeros((self._max_rows + SPARE_STATES, ITEM), np.int64),
                sparse_count=count(),
                sparse_rows=zeros(self._max_rows, np.int64),
                pieced_count=count(),
                pieced_rows=zeros(self._max_rows, np.int64),
                results=zeros((self._max_rows, RESULT), np.int64),
                origins=zeros(self._max_rows, np.int64),
                states=self._states,
            )
        return self._plans[window, wanted_only]

    def planning_steps(self) -> list[Step]:
        """Steps for the start of the pass, for every plan that has been asked for."""
        return [
            Step(plan_items, self._rows, self._span_count, self.shape, self._threads, plan)
            for plan in self._plans.values()
        ]

    def steps(
        self,
        layer: Layer,
        plan: WorkList,
        target: Input,
        results: Count,
        sinks: NDArray[np.float32] | None = None,
        tap: LogitTap | None = None,
    ) -> list[Step]:
        """From a layer's stored queries, keys and values to the input of its output projection."""
        sealed, selection = self._sealed, self.selection
        steps = []
        if sealed:
            steps.append(Step(seal, layer, sealed, over=self._row_count, times=self.shape.kv_heads))
        if selection:
            steps.append(
                Step(attend_sparsely, layer, plan, sealed, selection, over=plan.sparse_count, times=self._heads)
            )
        return [
            *steps,
            Step(attend, layer, plan, sealed, tap, over=plan.item_count, times=self.shape.kv_heads),
            Step(join_pieces, self.shape, plan, over=plan.pieced_count, times=self._heads),
            Step(finish_row, self.shape, plan, _in_base_2(sinks), target, over=results),
        ]

    def scoring_steps(self, layer: Layer, plan: WorkList, sinks: NDArray[np.float32] | None = None) -> list[Step]:
        """To follow a layer's `steps`, in a pass where a span has `scoring`."""
        return [
            Step(note_totals, layer, plan, _in_base_2(sinks), self._totals, over=self._row_count),
            Step(add_scores, layer, plan, self._sealed, self._totals, over=self._span_count, times=SHARES),
        ]

    @cached_property
    def _totals(self) -> NDArray[np.float32]:
        return zeros((self.shape.kv_heads, self._rows.capacity, 2), np.float32)
