"""Cuts a pass's attention into items of work. The cut changes no result, only how threads share the load.

An item is some consecutive rows of one span against a range of segments, and it leaves one softmax state for each
row. A row whose segments are spread over several items has its states, called pieces, joined afterwards.
"""

from typing import NamedTuple

from npu_forward.kernels.attention.pages import (
    FIRST_ROW,
    FIRST_SLOT,
    KEYS,
    ROWS,
    SCORED,
    SEGMENT,
    SPAN,
    SPARSE_END,
    WANTED,
    HeadShape,
    Rows,
    slot_of,
)
from npu_forward.kernels.program.buffers import ceil_div
from npu_forward.kernels.program.compiler import Pointer, compiled

ITEM_QUERIES = 128  # at most, of one KV head. They share a segment while it is in the core's cache.
_FEWEST_ITEM_QUERIES = 8  # an item is not halved below this, since it would no longer fill a tile
_TASKS_PER_THREAD = 3  # enough for fast cores to take over from slow ones
SPARE_STATES = 1024  # rows of `WorkList.states` beyond one for each row of the pass
SPARSE_BLOCK = 64  # queries that choose their keys together, and keys that are chosen together

# Columns of `WorkList.items`.
ITEM_ROW, ITEM_ROWS, ITEM_SEGMENT, ITEM_SEGMENTS, ITEM_STATE = range(5)
ITEM = 5
# Columns of `WorkList.results`: a row has `STATES` pieces, `STATE_STRIDE` apart from `FIRST_STATE` on.
FIRST_STATE, STATE_STRIDE, STATES = range(3)
RESULT = 3


class WorkList(NamedTuple):
    window: int  # a row sees this many slots, its own included; 0 for all
    wanted_only: int  # whether to leave out rows that do not go on to the logits, as a last layer can
    item_count: Pointer
    items: Pointer  # int64 (items, ITEM)
    sparse_count: Pointer
    sparse_rows: Pointer  # int64: the first row of each block of queries that attends sparsely
    pieced_count: Pointer
    pieced_rows: Pointer  # int64: the rows that have more than one piece
    results: Pointer  # int64 (rows, RESULT)
    origins: Pointer  # int64 (results,): each result's row in the pass
    states: Pointer  # float32 (states, heads, padded size + LANES): see `softmax`


@compiled
def visible_slots(span: Pointer, row: int, window: int) -> tuple[int, int]:
    """The first slot that a row of the pass sees, and one past its last."""
    if span[KEYS]:
        return 0, span[KEYS]
    end = slot_of(span, row) + 1
    first = max(end - window, 0) if window else 0
    return first, end


@compiled
def visible_segments(span: Pointer, row: int, rows: int, window: int) -> tuple[int, int]:
    """The first segment that any of these rows sees, and how many they see."""
    first_slot, _ = visible_slots(span, row, window)
    _, end_slot = visible_slots(span, row + rows - 1, window)
    first = first_slot // SEGMENT
    return first, ceil_div(end_slot, SEGMENT) - first


@compiled
def _list_rows(rows: Rows, span_count: int, plan: WorkList) -> None:
    """Note the span of each row, and the row behind each result."""
    results = 0
    for index in range(span_count):
        span = rows.spans + index * SPAN
        end = span[FIRST_ROW] + span[ROWS]
        first_result = end - span[WANTED] if plan.wanted_only else span[FIRST_ROW]
        for row in range(span[FIRST_ROW], end):
            rows.span_of[row] = index
            if row >= first_result:
                plan.origins[results] = row
                results += 1


@compiled
def _append(entries: Pointer, count: Pointer, value: int) -> None:
    entries[count[0]] = value
    count[0] += 1


@compiled
def _place_states(plan: WorkList, row: int, rows: int, first_state: int, pieces: int) -> None:
    for offset in range(rows):
        result = plan.results + (row + offset) * RESULT
        result[FIRST_STATE] = first_state + offset
        result[STATE_STRIDE] = rows
        result[STATES] = pieces
        if pieces > 1:
            _append(plan.pieced_rows, plan.pieced_count, row + offset)


@compiled
def _add_item(plan: WorkList, row: int, rows: int, segment: int, segments: int, first_state: int) -> None:
    item = plan.items + plan.item_count[0] * ITEM
    item[ITEM_ROW], item[ITEM_ROWS] = row, rows
    item[ITEM_SEGMENT], item[ITEM_SEGMENTS] = segment, segments
    item[ITEM_STATE] = first_state
    plan.item_count[0] += 1


@compiled
def _choose_cut(rows: int, segments: int, spare_states: int, shape: HeadShape, threads: int) -> tuple[int, bool]:
    """The rows in each of a span's items, and whether each segment gets an item of its own.

    Cutting by segments costs states, and cutting by rows makes more items read the same keys. So a short span, as in
    decode, is cut by segments, and a long one by rows, but no finer than it takes to keep every thread busy.
    """
    item_rows = ITEM_QUERIES
    while item_rows > 1 and item_rows * shape.group > ITEM_QUERIES:
        item_rows //= 2
    wanted_items = ceil_div(_TASKS_PER_THREAD * threads, shape.kv_heads)
    row_items = ceil_div(rows, item_rows)
    has_states = rows * (segments - 1) <= spare_states
    by_segments = has_states and (row_items == 1 or row_items < wanted_items)
    pieces = segments if by_segments else 1
    while item_rows > 1 and item_rows // 2 * shape.group >= _FEWEST_ITEM_QUERIES:
        if ceil_div(rows, item_rows) * pieces >= wanted_items:
            break
        item_rows //= 2
    return item_rows, by_segments


@compiled
def plan_items(
    _task: int, _scratch: Pointer, rows: Rows, span_count: Pointer, shape: HeadShape, threads: int, plan: WorkList
) -> None:
    """Fill in `plan` for the pass's spans."""
    _list_rows(rows, span_count[0], plan)
    plan.item_count[0] = plan.sparse_count[0] = plan.pieced_count[0] = 0
    states = 0  # how many are taken
    spare_states = SPARE_STATES
    for index in range(span_count[0]):
        span = rows.spans + index * SPAN
        start, end = span[FIRST_ROW], span[FIRST_ROW] + span[ROWS]
        if plan.wanted_only:
            start = end - max(span[WANTED], span[SCORED])
        elif not plan.window:
            sparse_rows = min(span[ROWS], span[SPARSE_END] - span[FIRST_SLOT])
            for _ in range(sparse_rows // SPARSE_BLOCK):
                _append(plan.sparse_rows, plan.sparse_count, start)
                _place_states(plan, start, SPARSE_BLOCK, states, 1)
                start += SPARSE_BLOCK
                states += SPARSE_BLOCK

        _, span_segments = visible_segments(span, start, end - start, plan.window)
        item_rows, by_segments = _choose_cut(end - start, span_segments, spare_states, shape, threads)
        for row in range(start, end, item_rows):
            count = min(item_rows, end - row)
            segment, segments = visible_segments(span, row, count, plan.window)
            pieces = segments if by_segments else 1
            spare_states -= count * (pieces - 1)
            _place_states(plan, row, count, states, pieces)
            for piece in range(pieces):
                _add_item(plan, row, count, segment + piece, segments // pieces, states)
                states += count
