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
    span_of,
)
from npu_forward.kernels.attention.plan import ITEM_QUERIES, WorkList, visible_slots
from npu_forward.kernels.attention.softmax import join_states, keep_seen, scale_logits, seen_by
from npu_forward.kernels.attention.tiles import carve, list_blocks, list_queries, multiply_keys, next_tile
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import exp2
from npu_forward.kernels.vector.memory import load_wide, pointer_to, store
from npu_forward.kernels.vector.pairs import whole_part

CERTAINTY = 2**36  # the mass that stands for a probability of 1
MAX_MASS = 2**63 // CERTAINTY - 1  # in probabilities, that one slot can take
SHARES = 16  # tasks for each span. They take its segments in turn, so no two write the same slot.


@compiled
def note_totals(row: int, scratch: Pointer, layer: Layer, plan: WorkList, sinks: Pointer, totals: Pointer) -> None:
    """`totals` is float32 (kv_heads, capacity, 2): each scoring query's peak, and the factor on its powers."""
    shape, span = layer.shape, span_of(layer, row)
    if row >= span[FIRST_ROW] + span[ROWS] - span[SCORED]:
        for head in range(shape.kv_heads * shape.group):
            join_states(scratch, plan, shape, row, head, sinks)
            total = totals + 2 * (head // shape.group * layer.rows.capacity + row * shape.group + head % shape.group)
            total[0], total[1] = scratch[shape.padded_size], CERTAINTY / scratch[shape.padded_size + 1]


@compiled
def _score_segment(
    scratch: Pointer, layer: Layer, sealed: Any, window: int, totals: Pointer, row: int, rows: int, segment: int
) -> None:
    shape, span, work = layer.shape, span_of(layer, row), carve(scratch, layer.shape)
    origin, first_block = segment * SEGMENT, segment * SEGMENT_BLOCKS
    mass = pointer_to(np.int64, span[MASS]) + layer.column * span[MASS_SLOTS] + origin
    for kv_head in range(shape.kv_heads):
        list_blocks(work.blocks, layer, sealed, kv_head, row, rows, window, first_block, first_block + SEGMENT_BLOCKS)
        list_queries(work, layer, sealed, kv_head, row, rows, shape.group, window, origin)
        queries, query = queries_of(layer, kv_head, row, rows, origin), 0
        while query < queries.length:
            tile = next_tile(work, shape, sealed, query, queries.length, 0, 0)
            multiply_keys(work, tile, queries.codes, shape, sealed)
            scale_logits(work, tile, queries.scales)
            for at in range(tile.queries):
                total = totals + 2 * (kv_head * layer.rows.capacity + row * shape.group + query + at)
                first, end = seen_by(work, tile, at)
                for block in range(tile.first, tile.end):
                    powers = exp2(load_wide(work.logits + at * SEGMENT + block * BLOCK, BLOCK) - total[0])
                    added = whole_part(keep_seen(powers * total[1], block, first, end, 0.0))
                    store(mass + block * BLOCK, load_wide(mass + block * BLOCK, BLOCK) + added)
            query += tile.queries


@compiled
def add_scores(task: int, scratch: Pointer, layer: Layer, plan: WorkList, sealed: Any, totals: Pointer) -> None:
    span, item_rows = layer.rows.spans + task // SHARES * SPAN, max(ITEM_QUERIES // layer.shape.group, 1)
    end = span[FIRST_ROW] + span[ROWS]
    share = task % SHARES
    for row in range(end - span[SCORED], end, item_rows):
        rows = min(item_rows, end - row)
        first_slot, end_slot = visible_slots(span, row, plan.window)[0], visible_slots(span, row + rows - 1, 0)[1]
        for segment in range(share, -(-end_slot // SEGMENT), SHARES):
            if segment >= first_slot // SEGMENT:
                _score_segment(scratch, layer, sealed, plan.window, totals, row, rows, segment)
