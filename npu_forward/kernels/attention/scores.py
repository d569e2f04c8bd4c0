"""Score output: how much attention each cached token gets from a span's last queries.

It runs after the kernel, whose peaks and denominators it takes, so it cannot change the attention. Probabilities
are added as integers, which makes their sum the same for any chunking and on any number of threads.
"""

from typing import Any

import numpy as np

from npu_forward.kernels.attention.kernel import queries_of
from npu_forward.kernels.attention.pages import (
    BLOCK,
    FIRST_ROW,
    MASS,
    MASS_SLOTS,
    ROWS,
    SCORED,
    SEGMENT,
    SEGMENT_BLOCKS,
    SPAN,
    Layer,
    query_index,
    span_of,
)
from npu_forward.kernels.attention.plan import ITEM_QUERIES, WorkList, visible_segments
from npu_forward.kernels.attention.softmax import final_totals, keep_seen, row_state, scale_logits, seen_by
from npu_forward.kernels.attention.tiles import carve, list_blocks, list_queries, multiply_keys, next_tile
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import exp2, lane_max
from npu_forward.kernels.vector.memory import load_wide, pointer_to, store
from npu_forward.kernels.vector.pairs import whole_part

CERTAINTY = 2**36  # the mass that stands for a probability of 1
MAX_MASS = 2**63 // CERTAINTY - 1  # the sum of probabilities that one slot can hold
SHARES = 16  # tasks for each span. They take its segments in turn, so no two write the same slot.


@compiled
def note_totals(row: int, _scratch: Pointer, layer: Layer, plan: WorkList, sinks: Pointer, totals: Pointer) -> None:
    """`totals` is float32 (kv_heads, capacity, 2): each scoring query's peak, and the factor on its powers."""
    shape, span = layer.shape, span_of(layer, row)
    first_scoring_row = span[FIRST_ROW] + span[ROWS] - span[SCORED]
    if row < first_scoring_row:
        return
    for head in range(shape.kv_heads * shape.group):
        kv_head, member = divmod(head, shape.group)
        peak, denominator, _ = final_totals(row_state(plan, shape, row, head), shape, head, sinks)
        total = totals + 2 * query_index(layer, kv_head, row, member)
        total[0] = lane_max(peak)  # the lanes are all equal
        total[1] = CERTAINTY / lane_max(denominator)


@compiled
def _score_segment(
    scratch: Pointer, layer: Layer, sealed: Any, window: int, totals: Pointer, row: int, rows: int, segment: int
) -> None:
    """Add the probabilities that these rows give one segment's slots, in every head, to the span's mass."""
    shape, span, work = layer.shape, span_of(layer, row), carve(scratch, layer.shape)
    origin, first_block = segment * SEGMENT, segment * SEGMENT_BLOCKS
    mass = pointer_to(np.int64, span[MASS]) + layer.column * span[MASS_SLOTS] + origin
    for kv_head in range(shape.kv_heads):
        list_blocks(work.blocks, layer, sealed, kv_head, row, rows, window, first_block, first_block + SEGMENT_BLOCKS)
        list_queries(work, layer, sealed, kv_head, row, rows, shape.group, window, origin)
        queries = queries_of(layer, kv_head, row, rows, origin)
        query = 0
        while query < queries.length:
            tile = next_tile(work, shape, sealed, query, queries.length, 0, 0)
            multiply_keys(work, tile, queries.codes, shape, sealed)
            scale_logits(work, tile, queries.scales)
            for at in range(tile.queries):
                total = totals + 2 * query_index(layer, kv_head, row, query + at)
                peak, factor = total[0], total[1]
                first, end = seen_by(work, tile, at)
                for block in range(tile.first, tile.end):
                    powers = exp2(load_wide(work.logits + at * SEGMENT + block * BLOCK, BLOCK) - peak)
                    added = whole_part(keep_seen(powers * factor, block, first, end, 0.0))
                    store(mass + block * BLOCK, load_wide(mass + block * BLOCK, BLOCK) + added)
            query += tile.queries


@compiled
def add_scores(task: int, scratch: Pointer, layer: Layer, plan: WorkList, sealed: Any, totals: Pointer) -> None:
    """One share of one span's segments."""
    index, share = divmod(task, SHARES)
    span = layer.rows.spans + index * SPAN
    end = span[FIRST_ROW] + span[ROWS]
    item_rows = max(ITEM_QUERIES // layer.shape.group, 1)
    for row in range(end - span[SCORED], end, item_rows):
        rows = min(item_rows, end - row)
        first, segments = visible_segments(span, row, rows, plan.window)
        for segment in range(share, first + segments, SHARES):
            if segment >= first:
                _score_segment(scratch, layer, sealed, plan.window, totals, row, rows, segment)
