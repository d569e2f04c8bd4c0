"""Cuts a pass's attention into items of work. The cut changes no result, only how threads share the load."""

from typing import NamedTuple

from npu_forward.kernels.attention.pages import FIRST_ROW, FIRST_SLOT, KEYS, ROWS, SEGMENT, SPAN, WANTED, Rows
from npu_forward.kernels.compiler import Pointer, compiled

_ITEM_QUERIES = 96  # of one KV head, that share a segment while it is in the core's cache
SPARE_STATES = 1024  # rows of `Plan.states` beyond one for each row of the pass

# Columns of `Plan.items`: consecutive rows of one span against a range of segments.
ITEM_ROW, ITEM_ROWS, ITEM_SEGMENT, ITEM_SEGMENTS, ITEM_STATE = range(5)
ITEM = 5
# Columns of `Plan.results`: where the states of one result lie.
FIRST_STATE, STATE_STRIDE, STATES = range(3)
RESULT = 3


class Plan(NamedTuple):
    window: int  # a row sees this many slots, its own included; 0 for all
    wanted_only: int  # whether to leave out rows that do not go on to the logits, as a last layer can
    item_count: Pointer
    items: Pointer  # int64 (items, ITEM)
    results: Pointer  # int64 (results, RESULT)
    origins: Pointer  # int64 (results,): each result's row in the pass
    states: Pointer  # float32 (states, heads, padded size + LANES): see `softmax.merge`


@compiled
def visible_slots(span: Pointer, row: int, window: int) -> tuple[int, int]:
    """The first slot that a row of the pass sees, and one past its last."""
    if span[KEYS]:
        return 0, span[KEYS]
    end = span[FIRST_SLOT] + row - span[FIRST_ROW] + 1
    return max(end - window, 0) if window else 0, end


@compiled
def plan_items(_task: int, _scratch: Pointer, rows: Rows, span_count: Pointer, group: int, plan: Plan) -> None:
    """A long span is cut by rows. A short one, as in decode, is cut by segments while spare states last."""
    item_rows = max(_ITEM_QUERIES // group, 1)
    items = states = results = 0
    for index in range(span_count[0]):
        span = rows.spans + index * SPAN
        end = span[FIRST_ROW] + span[ROWS]
        for row in range(span[FIRST_ROW], end):
            rows.span_of[row] = index
        start = end - span[WANTED] if plan.wanted_only else span[FIRST_ROW]
        for row in range(start, end, item_rows):
            count = min(item_rows, end - row)
            segment = visible_slots(span, row, plan.window)[0] // SEGMENT
            segments = -(-visible_slots(span, row + count - 1, plan.window)[1] // SEGMENT) - segment
            fits = states - results + count * (segments - 1) <= SPARE_STATES
            pieces = segments if count == end - start and fits else 1
            for offset in range(count):
                result = plan.results + results * RESULT
                result[FIRST_STATE], result[STATE_STRIDE], result[STATES] = states + offset, count, pieces
                plan.origins[results] = row + offset
                results += 1
            for piece in range(pieces):
                item = plan.items + items * ITEM
                item[ITEM_ROW], item[ITEM_ROWS], item[ITEM_STATE] = row, count, states
                item[ITEM_SEGMENT], item[ITEM_SEGMENTS] = segment + piece, segments // pieces
                items += 1
                states += count
    plan.item_count[0] = items
