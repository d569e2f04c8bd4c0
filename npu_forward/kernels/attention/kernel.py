"""The attention kernel, as three steps.

`attend` runs each item of the plan for each KV head. `join_pieces` joins the states of rows that were spread over
several items. `finish_row` turns a row's states into the input of the output projection.
"""

from typing import Any, NamedTuple

from npu_forward.kernels.attention.pages import SEGMENT, SEGMENT_BLOCKS, HeadShape, Layer, query_index
from npu_forward.kernels.attention.plan import (
    ITEM,
    ITEM_ROW,
    ITEM_ROWS,
    ITEM_SEGMENT,
    ITEM_SEGMENTS,
    ITEM_STATE,
    WorkList,
)
from npu_forward.kernels.attention.softmax import (
    add_segment,
    clear_states,
    final_totals,
    join_states,
    row_state,
    save_states,
    scale_logits,
    seen_by,
    weigh,
)
from npu_forward.kernels.attention.tiles import (
    QueryTile,
    Work,
    carve,
    list_blocks,
    list_queries,
    multiply_keys,
    multiply_values,
    next_tile,
    prefetch_pace,
)
from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.steps.projection import Input, write_input
from npu_forward.kernels.vector.lanes import full_wide
from npu_forward.kernels.vector.memory import load, store, store_first
from npu_forward.kernels.vector.types import LANES


class LogitTap(NamedTuple):
    """Where the kernel also writes its base-2 logits, for the slots that each query sees."""

    logits: Pointer  # float32 (rows, tapped heads, slots)
    places: Pointer  # int64 (heads,): a head's index among the tapped ones, or -1
    heads: int
    slots: int


class Queries(NamedTuple):
    """A task's queries, in the order of their rows."""

    codes: Pointer  # int16 (length, padded size)
    scales: Pointer
    length: int
    row: int  # of the first query
    head: int  # of the first query
    origin: int  # the slot that the task's `Work` counts from


@compiled
def queries_of(layer: Layer, kv_head: int, row: int, rows: int, origin: int) -> Queries:
    shape = layer.shape
    index = query_index(layer, kv_head, row, 0)
    codes = layer.rows.queries + index * shape.padded_size
    scales = layer.rows.query_scales + index
    return Queries(codes, scales, rows * shape.group, row, kv_head * shape.group, origin)


@compiled
def _show_logits(tap: LogitTap, work: Work, tile: QueryTile, queries: Queries, group: int) -> None:
    for at in range(tile.queries):
        offset, member = divmod(tile.query + at, group)
        place = tap.places[queries.head + member]
        if place < 0:
            continue
        line = (queries.row + offset) * tap.heads + place
        target = tap.logits + line * tap.slots + queries.origin + tile.start
        first, end = seen_by(work, tile, at)
        end = min(end, SEGMENT)
        for slot in range(max(first, 0), end, LANES):
            store_first(target + slot, load(work.logits + at * SEGMENT + slot), end - slot)


@compiled
def sweep(work: Work, queries: Queries, segments: int, shape: HeadShape, sealed: Any, tap: Any) -> None:
    """Take the listed queries through the listed blocks, and leave their states in `work`."""
    clear_states(work, queries.length, shape)
    pace = prefetch_pace(shape, sealed, queries.length)
    for start in range(0, segments * SEGMENT, SEGMENT):
        query = 0
        while query < queries.length:
            tile = next_tile(work, shape, sealed, query, queries.length, start, pace)
            query += tile.queries
            sees_segment = tile.first < tile.end
            if sees_segment:
                multiply_keys(work, tile, queries.codes, shape, sealed)
                peaks = scale_logits(work, tile, queries.scales)
                if tap is not None:
                    _show_logits(tap, work, tile, queries, shape.group)
                denominators, units = weigh(work, tile, peaks)
                multiply_values(work, tile, shape, sealed)
                add_segment(work, tile, peaks, denominators, units, shape)


@compiled
def _list_item(target: Pointer, layer: Layer, plan: WorkList, sealed: Any, task: int, segments: int) -> None:
    """Write the addresses of the blocks in the first `segments` segments of a task."""
    index, kv_head = divmod(task, layer.shape.kv_heads)
    item = plan.items + index * ITEM
    first = item[ITEM_SEGMENT] * SEGMENT_BLOCKS
    end = first + segments * SEGMENT_BLOCKS
    list_blocks(target, layer, sealed, kv_head, item[ITEM_ROW], item[ITEM_ROWS], plan.window, first, end)


@compiled
def attend(task: int, scratch: Pointer, layer: Layer, plan: WorkList, sealed: Any, tap: Any) -> None:
    """One item for one KV head.

    An item's tasks are consecutive, so that a row stays with the thread that has it in the steps before and after.
    """
    shape, work = layer.shape, carve(scratch, layer.shape)
    index, kv_head = divmod(task, shape.kv_heads)
    item = plan.items + index * ITEM
    row, rows = item[ITEM_ROW], item[ITEM_ROWS]
    origin, segments = item[ITEM_SEGMENT] * SEGMENT, item[ITEM_SEGMENTS]
    _list_item(work.blocks, layer, plan, sealed, task, segments)
    # This thread will most likely run the next task too, so it prefetches that one's first segment.
    next_task = min(task + 1, plan.item_count[0] * shape.kv_heads - 1)
    _list_item(work.blocks + segments * SEGMENT_BLOCKS, layer, plan, sealed, next_task, 1)
    list_queries(work, layer, sealed, kv_head, row, rows, shape.group, plan.window, origin)
    sweep(work, queries_of(layer, kv_head, row, rows, origin), segments, shape, sealed, tap)
    save_states(work, plan, shape, item[ITEM_STATE], rows, kv_head * shape.group, shape.group)


@compiled
def join_pieces(task: int, _scratch: Pointer, shape: HeadShape, plan: WorkList) -> None:
    """One head of one row that has several pieces. Deep in a sequence, a whole row is too much for one thread."""
    index, head = divmod(task, shape.kv_heads * shape.group)
    join_states(plan, shape, plan.pieced_rows[index], head)


@compiled
def finish_row(result: int, scratch: Pointer, shape: HeadShape, plan: WorkList, sinks: Pointer, target: Input) -> None:
    """Divide each head's sum by its denominator, and hand the heads to the output projection."""
    last_panel = scratch + (target.rotation.width - PANEL)
    store(last_panel, full_wide(0.0, PANEL))  # the heads may end before the padded width does
    for head in range(shape.kv_heads * shape.group):
        state = row_state(plan, shape, plan.origins[result], head)
        _, denominator, factor = final_totals(state, shape, head, sinks)
        inverse = 1.0 / denominator
        for at in range(0, shape.size, LANES):
            store_first(scratch + head * shape.size + at, load(state + at) * factor * inverse, shape.size - at)
    write_input(target, result, scratch)
