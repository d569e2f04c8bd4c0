"""Cuts a pass's attention into items of work. The cut changes no result, only how threads share the load."""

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
    Rows,
    slot_of,
)
from npu_forward.kernels.program.compiler import Pointer, compiled

ITEM_QUERIES = 128  # of one KV head, that share a segment while it is in the core's cache
SPARE_STATES = 1024  # rows of `WorkList.states` beyond one for each row of the pass
SPARSE_BLOCK = 64  # queries that choose their keys together, and keys that are chosen together

# Columns of `WorkList.items`: consecutive rows of one span against a range of segments.
ITEM_ROW, ITEM_ROWS, ITEM_SEGMENT, ITEM_SEGMENTS, ITEM_STATE = range(5)
ITEM = 5
# Columns of `WorkList.results`: where the states of one row lie.
FIRST_STATE, STATE_STRIDE, STATES = range(3)
RESULT = 3


class WorkList(NamedTuple):
    window: int  # a row sees this many slots, its own included; 0 for all
    wanted_only: int  # whether to leave out rows that do not go on to the logits, as a last layer can
    item_count: Pointer
    items: Pointer  # int64 (items, ITEM)
    sparse_count: Pointer
    sparse_rows: Pointer  # int64: the first row of each block of queries that attends sparsely
    results: Pointer  # int64 (rows, RESULT)
    origins: Pointer  # int64 (results,): each result's row in the pass
    states: Pointer  # float32 (states, heads, padded size + LANES): see `softmax`


@compiled
def visible_slots(span: Pointer, row: int, window: int) -> tuple[int, int]:
    """The first slot that a row of the pass sees, and one past its last."""
    if span[KEYS]:
        return 0, span[KEYS]
    end = slot_of(span, row) + 1
    return max(end - window, 0) if window else 0, end


@compiled
def _place_states(plan: WorkList, row: int, rows: int, first_state: int, pieces: int) -> None:
    for offset in range(rows):
        result = plan.results + (row + offset) * RESULT
        result[FIRST_STATE], result[STATE_STRIDE], result[STATES] = first_state + offset, rows, pieces


@compiled
def plan_items(_task: int, _scratch: Pointer, rows: Rows, span_count: Pointer, group: int, plan: WorkList) -> None:
    """A long span is cut by rows. A short one, as in decode, is cut by segments while spare states last."""
    item_rows = ITEM_QUERIES
    while item_rows > 1 and item_rows * group > ITEM_QUERIES:
        item_rows //= 2
    items = sparse_items = states = results = 0
    spare = SPARE_STATES
    for index in range(span_count[0]):
        span = rows.spans + index * SPAN
        start, end = span[FIRST_ROW], span[FIRST_ROW] + span[ROWS]
        for row in range(start, end):
            rows.span_of[row] = index
            if not plan.wanted_only or row >= end - span[WANTED]:
                plan.origins[results] = row
                results += 1
        if plan.wanted_only:
            start = end - max(span[WANTED], span[SCORED])
        elif not plan.window:
            for _ in range(min(span[ROWS], span[SPARSE_END] - span[FIRST_SLOT]) // SPARSE_BLOCK):
                plan.sparse_rows[sparse_items] = start
                _place_states(plan, start, SPARSE_BLOCK, states, 1)
                sparse_items, start, states = sparse_items + 1, start + SPARSE_BLOCK, states + SPARSE_BLOCK
        for row in range(start, end, item_rows):
            count = min(item_rows, end - row)
            segment = visible_slots(span, row, plan.window)[0] // SEGMENT
            segments = -(-visible_slots(span, row + count - 1, plan.window)[1] // SEGMENT) - segment
            pieces = segments if count == end - start and count * (segments - 1) <= spare else 1
            spare -= count * (pieces - 1)
            _place_states(plan, row, count, states, pieces)
            for piece in range(pieces):
                item = plan.items + items * ITEM
                item[ITEM_ROW], item[ITEM_ROWS], item[ITEM_STATE] = row, count, states
                item[ITEM_SEGMENT], item[ITEM_SEGMENTS] = segment + piece, segments // pieces
                items += 1
                states += count
    plan.item_count[0], plan.sparse_count[0] = items, sparse_items
