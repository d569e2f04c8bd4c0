"""The attention kernel. A task is one item of the plan for one KV head; `finish_row` then joins the items."""

from typing import Any, NamedTuple

import numpy as np

from npu_forward.kernels.attention.pages import (
    BLOCK,
    CHANNELS,
    SEGMENT,
    SPAN,
    HeadShape,
    Layer,
    keys_of,
    scales_after,
    values_after,
)
from npu_forward.kernels.attention.plan import (
    FIRST_STATE,
    ITEM,
    ITEM_ROW,
    ITEM_ROWS,
    ITEM_SEGMENT,
    ITEM_SEGMENTS,
    ITEM_STATE,
    RESULT,
    STATE_STRIDE,
    STATES,
    Plan,
    visible_slots,
)
from npu_forward.kernels.attention.softmax import clear, exponentiate, merge, round_weights, scale_logits
from npu_forward.kernels.compiler import Pointer, compiled
from npu_forward.kernels.projection import Input, write_input
from npu_forward.kernels.vector.dots import HAS_WIDE_REGISTERS, accumulate, tile_of
from npu_forward.kernels.vector.lanes import convert, full_wide, reinterpret
from npu_forward.kernels.vector.memory import (
    address_of,
    load,
    load_wide,
    pointer_to,
    prefetch,
    store,
    store_first,
    store_rows,
)
from npu_forward.kernels.vector.types import LANES
from npu_forward.kernels.weights import PANEL

TILE = 8 if HAS_WIDE_REGISTERS else 2  # queries that meet a block together
_SHORT_TILE = TILE // 2
_PAIRS = 2 * BLOCK  # int16 in one row of a key block and, as CHANNELS equals BLOCK, of a value block


class LogitTap(NamedTuple):
    """Where the kernel also writes its base-2 logits, for the slots that each query sees."""

    logits: Pointer  # float32 (rows, tapped heads, slots)
    places: Pointer  # int64 (heads,): a head's index among the tapped ones, or -1
    heads: int
    slots: int


class _Work(NamedTuple):
    """A thread's scratch. Slots and blocks count from the start of the segment."""

    logits: Pointer  # float32 (TILE, SEGMENT); int32 products first, and weights last
    weights: Pointer  # int16 (TILE, SEGMENT)
    key_scales: Pointer  # float32 (SEGMENT,)
    value_scales: Pointer
    blocks: Pointer  # int64 (SEGMENT / BLOCK + 1,): the address of each block's keys
    seen: Pointer  # int64 (TILE, 2): the slots that each query sees
    units: Pointer  # float32 (TILE,)
    states: Pointer  # float32 (TILE, padded size + LANES): this segment alone; int32 sums first


@compiled
def _carve(scratch: Pointer) -> _Work:
    weights = scratch + TILE * SEGMENT
    scales = weights + TILE * SEGMENT // 2
    small = scales + 2 * SEGMENT
    blocks, seen = pointer_to(np.int64, small), pointer_to(np.int64, small + 64)
    return _Work(
        scratch, pointer_to(np.int16, weights), scales, scales + SEGMENT, blocks, seen, small + 128, small + 192
    )


@compiled
def _multiply(tile: Any, rows: Pointer, stride: int, columns: Pointer, pairs: int, upcoming: Pointer) -> Any:
    for pair in range(pairs):
        prefetch(upcoming + pair * _PAIRS)
        prefetch(upcoming + pair * _PAIRS + _PAIRS // 2)
        tile = accumulate(tile, rows + 2 * pair, stride, load_wide(columns + pair * _PAIRS, _PAIRS))
    return tile


@compiled
def _multiply_keys(zeros: Any, layer: Layer, work: _Work, queries: Pointer, first: int, end: int) -> None:
    shape = layer.shape
    for block in range(first, end):
        keys = pointer_to(np.int16, work.blocks[block])
        upcoming = pointer_to(np.int16, work.blocks[block + 1])
        if block + 1 == end:
            upcoming = values_after(pointer_to(np.int16, work.blocks[first]), shape)
        products = _multiply(zeros, queries, shape.padded_size, keys, shape.padded_size // 2, upcoming)
        store_rows(pointer_to(np.int32, work.logits) + block * BLOCK, SEGMENT, products)


@compiled
def _multiply_values(zeros: Any, layer: Layer, work: _Work, first: int, end: int) -> None:
    shape = layer.shape
    for channel in range(0, shape.padded_size, CHANNELS):
        sums = zeros
        for block in range(first, end):
            values = values_after(pointer_to(np.int16, work.blocks[block]), shape) + channel * BLOCK
            upcoming = values_after(pointer_to(np.int16, work.blocks[block + 1]), shape) + channel * BLOCK
            sums = _multiply(sums, work.weights + block * BLOCK, SEGMENT, values, BLOCK // 2, upcoming)
        store_rows(pointer_to(np.int32, work.states) + channel, shape.padded_size + LANES, sums)


@compiled
def _open_segment(layer: Layer, work: _Work, span: Pointer, kv_head: int, start: int, first: int, end: int) -> None:
    """Find the blocks that hold slots `first` to `end - 1` of the segment at `start`, and gather their scales."""
    for block in range(first // BLOCK, -(-end // BLOCK)):
        keys = keys_of(layer, span, start // BLOCK + block, kv_head)
        work.blocks[block] = work.blocks[block + 1] = address_of(keys)
        values = values_after(keys, layer.shape)
        store(work.key_scales + block * BLOCK, load_wide(scales_after(keys, layer.shape), BLOCK))
        store(work.value_scales + block * BLOCK, load_wide(scales_after(values, layer.shape), BLOCK))


@compiled
def _show_logits(tap: LogitTap, logits: Pointer, row: int, head: int, start: int, first: int, end: int) -> None:
    if tap is not None and tap.places[head] >= 0:
        target = tap.logits + (row * tap.heads + tap.places[head]) * tap.slots + start
        for at in range(first, end, LANES):
            store_first(target + at, load(logits + at), end - at)


@compiled
def _attend_tile(layer: Layer, work: _Work, tap: LogitTap, kv_head: int, query: int, count: int, start: int) -> None:
    """Leave in `work.states` what one segment gives `count` queries, from index `query` of the KV head's on."""
    shape, size = layer.shape, layer.shape.padded_size
    first_block, end_block = work.seen[0] // BLOCK, -(-work.seen[2 * count - 1] // BLOCK)
    index = kv_head * layer.rows.capacity + query
    queries = layer.rows.queries + index * size
    zero = reinterpret(np.int32, full_wide(0.0, BLOCK))
    # A tile may have more rows than there are queries. What it computes for them is never read.
    if count > _SHORT_TILE:
        _multiply_keys(tile_of(TILE, zero), layer, work, queries, first_block, end_block)
    else:
        _multiply_keys(tile_of(_SHORT_TILE, zero), layer, work, queries, first_block, end_block)

    # Three loops, not one, so that a query's reductions overlap with the next query's work.
    for at in range(count):
        logits, first, end = work.logits + at * SEGMENT, work.seen[2 * at], work.seen[2 * at + 1]
        peak = scale_logits(logits, work.key_scales, layer.rows.query_scales[index + at], first, end)
        work.states[at * (size + LANES) + size] = peak
        row, member = divmod(query + at, shape.group)
        _show_logits(tap, logits, row, kv_head * shape.group + member, start, first, end)
    for at in range(count):
        logits, first, end = work.logits + at * SEGMENT, work.seen[2 * at], work.seen[2 * at + 1]
        summary = work.states + at * (size + LANES) + size
        summary[1], work.units[at] = exponentiate(logits, work.value_scales, summary[0], first, end)
    for at in range(count):
        logits, first, end = work.logits + at * SEGMENT, work.seen[2 * at], work.seen[2 * at + 1]
        round_weights(logits, work.units[at], first, end, work.weights + at * SEGMENT)

    if count > _SHORT_TILE:
        _multiply_values(tile_of(TILE, zero), layer, work, first_block, end_block)
    else:
        _multiply_values(tile_of(_SHORT_TILE, zero), layer, work, first_block, end_block)
    for at in range(count):
        for channel in range(0, size, LANES):
            sums = work.states + at * (size + LANES) + channel
            store(sums, convert(np.float32, load(pointer_to(np.int32, sums))) * work.units[at])


@compiled
def _state(plan: Plan, shape: HeadShape, index: int, head: int) -> Pointer:
    return plan.states + (index * shape.kv_heads * shape.group + head) * (shape.padded_size + LANES)


@compiled
def _seen_in_segment(span: Pointer, row: int, window: int, start: int) -> tuple[int, int]:
    first, end = visible_slots(span, row, window)
    return min(max(first - start, 0), SEGMENT), min(max(end - start, 0), SEGMENT)


@compiled
def attend(task: int, scratch: Pointer, layer: Layer, plan: Plan, tap: LogitTap) -> None:
    kv_head, item_index = divmod(task, plan.item_count[0])
    item = plan.items + item_index * ITEM
    first_row, rows = item[ITEM_ROW], item[ITEM_ROWS]
    span = layer.rows.spans + layer.rows.span_of[first_row] * SPAN
    shape, size, work = layer.shape, layer.shape.padded_size, _carve(scratch)
    first_head = kv_head * shape.group
    for offset in range(rows):
        for head in range(first_head, first_head + shape.group):
            clear(_state(plan, shape, item[ITEM_STATE] + offset, head), size)

    for segment in range(item[ITEM_SEGMENT], item[ITEM_SEGMENT] + item[ITEM_SEGMENTS]):
        start = segment * SEGMENT
        first = _seen_in_segment(span, first_row, plan.window, start)[0]
        end = _seen_in_segment(span, first_row + rows - 1, plan.window, start)[1]
        _open_segment(layer, work, span, kv_head, start, first, end)
        for query in range(0, rows * shape.group, TILE):
            count = min(TILE, rows * shape.group - query)
            for at in range(count):
                row = first_row + (query + at) // shape.group
                work.seen[2 * at], work.seen[2 * at + 1] = _seen_in_segment(span, row, plan.window, start)
            if work.seen[0] == work.seen[2 * count - 1]:
                continue
            _attend_tile(layer, work, tap, kv_head, first_row * shape.group + query, count, start)
            for at in range(count):
                offset, member = divmod(query + at, shape.group)
                state = _state(plan, shape, item[ITEM_STATE] + offset, first_head + member)
                merge(state, work.states + at * (size + LANES), size)


@compiled
def finish_row(result: int, scratch: Pointer, shape: HeadShape, plan: Plan, sinks: Pointer, target: Input) -> None:
    """Join a result's states, and hand its heads to the output projection.

    `sinks` is None, or each head's base-2 logit for a key that has no value.
    """
    where, size, heads = plan.results + result * RESULT, shape.padded_size, shape.kv_heads * shape.group
    store(scratch + (target.rotation.width - PANEL), full_wide(0.0, PANEL))
    sink = scratch + target.rotation.width
    for head in range(heads):
        state = _state(plan, shape, where[FIRST_STATE], head)
        for piece in range(1, where[STATES]):
            merge(state, _state(plan, shape, where[FIRST_STATE] + piece * where[STATE_STRIDE], head), size)
        if sinks is not None:
            clear(sink, size)
            sink[size], sink[size + 1] = sinks[head], 1
            merge(state, sink, size)
        inverse = np.float32(1) / state[size + 1]
        for at in range(0, shape.size, LANES):
            store_first(scratch + head * shape.size + at, load(state + at) * inverse, shape.size - at)
    write_input(target, result, scratch)
