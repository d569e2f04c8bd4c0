"""The attention kernel. A task is one item of the plan for one KV head; `finish_row` then joins the items."""

from typing import Any, NamedTuple

import numpy as np

from npu_forward.kernels.attention.pages import SEGMENT, SEGMENT_BLOCKS, HeadShape, Layer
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
    join_states,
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
    # For a tap: the first one's row and head, and the slot that `Work` counts from.
    row: int
    head: int
    origin: int


@compiled
def queries_of(layer: Layer, kv_head: int, row: int, rows: int, origin: int) -> Queries:
    shape = layer.shape
    index = kv_head * layer.rows.capacity + row * shape.group
    codes, scales = layer.rows.queries + index * shape.padded_size, layer.rows.query_scales + index
    return Queries(codes, scales, rows * shape.group, row, kv_head * shape.group, origin)


@compiled
def _show_logits(tap: LogitTap, work: Work, tile: QueryTile, queries: Queries, group: int) -> None:
    for at in range(tile.queries):
        offset, member = divmod(tile.query + at, group)
        place = tap.places[queries.head + member]
        if place >= 0:
            target = tap.logits + ((queries.row + offset) * tap.heads + place) * tap.slots + queries.origin + tile.start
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
            if tile.first < tile.end:
                multiply_keys(work, tile, queries.codes, shape, sealed)
                peaks = scale_logits(work, tile, queries.scales)
                if tap is not None:
                    _show_logits(tap, work, tile, queries, shape.group)
                denominators, units = weigh(work, tile, peaks)
                multiply_values(work, tile, shape, sealed)
                add_segment(work, tile, peaks, denominators, units, shape)


@compiled
def _list_item(target: Pointer, layer: Layer, plan: WorkList, sealed: Any, task: int, segments: int) -> None:
    index, kv_head = divmod(task, layer.shape.kv_heads)
    item = plan.items + index * ITEM
    first = item[ITEM_SEGMENT] * SEGMENT_BLOCKS
    end = first + segments * SEGMENT_BLOCKS
    list_blocks(target, layer, sealed, kv_head, item[ITEM_ROW], item[ITEM_ROWS], plan.window, first, end)


@compiled
def attend(task: int, scratch: Pointer, layer: Layer, plan: WorkList, sealed: Any, tap: Any) -> None:
    """Tasks go by item first, so that a row stays with the thread that the steps around this one give it to."""
    shape, work = layer.shape, carve(scratch, layer.shape)
    index, kv_head = divmod(task, shape.kv_heads)
    item = plan.items + index * ITEM
    row, rows, segments, origin = item[ITEM_ROW], item[ITEM_ROWS], item[ITEM_SEGMENTS], item[ITEM_SEGMENT] * SEGMENT
    _list_item(work.blocks, layer, plan, sealed, task, segments)
    following = min(task + 1, plan.item_count[0] * shape.kv_heads - 1)  # most likely this thread's too
    _list_item(work.blocks + segments * SEGMENT_BLOCKS, layer, plan, sealed, following, 1)
    list_queries(work, layer, sealed, kv_head, row, rows, shape.group, plan.window, origin)
    sweep(work, queries_of(layer, kv_head, row, rows, origin), segments, shape, sealed, tap)
    save_states(work, plan, shape, item[ITEM_STATE], rows, kv_head * shape.group, shape.group)


@compiled
def finish_row(result: int, scratch: Pointer, shape: HeadShape, plan: WorkList, sinks: Pointer, target: Input) -> None:
    """Join a result's states, and hand its heads to the output projection."""
    store(scratch + (target.rotation.width - PANEL), full_wide(0.0, PANEL))
    state = scratch + target.rotation.width
    for head in range(shape.kv_heads * shape.group):
        join_states(state, plan, shape, plan.origins[result], head, sinks)
        inverse = np.float32(1) / state[shape.padded_size + 1]
        for at in range(0, shape.size, LANES):
            store_first(scratch + head * shape.size + at, load(state + at) * inverse, shape.size - at)
    write_input(target, result, scratch)
