"""The buffers of a pass's attention, and the steps that use them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.kernel import TILE, LogitTap, attend, finish_row
from npu_forward.kernels.attention.pages import SPAN, HeadShape, Layer, Rows
from npu_forward.kernels.attention.plan import ITEM, RESULT, SPARE_STATES, Plan, plan_items
from npu_forward.kernels.buffers import zeros
from npu_forward.kernels.program import Count, Step, count
from npu_forward.kernels.projection import Input
from npu_forward.kernels.vector.lanes import LOG2_E
from npu_forward.kernels.vector.types import LANES


class Span(NamedTuple):
    """One sequence's consecutive rows in a pass."""

    rows: int
    first_slot: int
    table: NDArray[np.int32]  # (blocks, layers) page numbers, which must cover the new slots
    wanted: int  # how many of the last rows go on to the logits
    keys: int = 0  # 0 for causal attention; otherwise every row sees this many slots


class Attention:
    """Serves every layer whose sequences have the same slots. Call `set_spans` before each pass."""

    def __init__(self, shape: HeadShape, pool: NDArray[np.uint8], layers: int, max_rows: int) -> None:
        self.shape, self._pool, self._layers, self._max_rows = shape, pool, layers, max_rows
        capacity = max_rows * shape.group + TILE
        self._rows = Rows(
            spans=zeros((max_rows, SPAN), np.int64),
            span_of=zeros(max_rows, np.int64),
            queries=zeros((shape.kv_heads, capacity, shape.padded_size), np.int16),
            query_scales=zeros((shape.kv_heads, capacity), np.float32),
            capacity=capacity,
        )
        self._span_count = count()
        heads = shape.kv_heads * shape.group
        self._states = zeros((max_rows + SPARE_STATES, heads, shape.padded_size + LANES), np.float32)
        self._plans: dict[tuple[int, bool], Plan] = {}

    def set_spans(self, spans: Sequence[Span]) -> None:
        first_row = 0
        for index, span in enumerate(spans):
            table = span.table.ctypes.data
            self._rows.spans[index] = (first_row, span.rows, span.first_slot, table, span.wanted, span.keys)
            first_row += span.rows
        self._span_count[0] = len(spans)

    def layer(self, index: int, logit_scale: float) -> Layer:
        """What `store.put_query` and `store.put_key_value` write through."""
        return Layer(self.shape, self._rows, self._pool, index, self._layers, logit_scale * LOG2_E)

    def plan(self, window: int = 0, wanted_only: bool = False) -> Plan:
        if (window, wanted_only) not in self._plans:
            self._plans[window, wanted_only] = Plan(
                window,
                wanted_only,
                item_count=count(),
                items=zeros((self._max_rows + SPARE_STATES, ITEM), np.int64),
                results=zeros((self._max_rows, RESULT), np.int64),
                origins=zeros(self._max_rows, np.int64),
                states=self._states,
            )
        return self._plans[window, wanted_only]

    def planning_steps(self) -> list[Step]:
        """Steps for the start of the pass, for every plan that has been asked for."""
        arguments = (self._rows, self._span_count, self.shape.group)
        return [Step(plan_items, *arguments, plan) for plan in self._plans.values()]

    def steps(
        self,
        layer: Layer,
        plan: Plan,
        target: Input,
        results: Count,
        sinks: NDArray[np.float32] | None = None,
        tap: LogitTap | None = None,
    ) -> list[Step]:
        """From a layer's stored queries, keys and values to the input of its output projection."""
        base_2_sinks = None if sinks is None else sinks * np.float32(LOG2_E)
        return [
            Step(attend, layer, plan, tap, over=plan.item_count, times=self.shape.kv_heads),
            Step(finish_row, self.shape, plan, base_2_sinks, target, over=results),
        ]
