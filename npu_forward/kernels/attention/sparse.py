"""XAttention: each block of queries attends only to the blocks of keys that hold most of its estimated attention.

The estimate is the mean logit along the antidiagonal of each `RUN` x `RUN` square of logits. The queries are
transposed like keys, each run of them reversed, so the keys are read as they lie, once for every `RUN` queries.
The chosen blocks then go through the ordinary kernel as if they were the whole sequence.
"""

from typing import Any, NamedTuple

import numpy as np

from npu_forward.kernels.attention.kernel import Queries, queries_of, sweep
from npu_forward.kernels.attention.pages import (
    BLOCK,
    CHANNELS,
    KEY_SIDE,
    PAIRS,
    SEGMENT_BLOCKS,
    HeadShape,
    Layer,
    plain_block,
    scales_of,
    slot_of,
    span_of,
)
from npu_forward.kernels.attention.plan import FIRST_STATE, RESULT, SPARSE_BLOCK, WorkList
from npu_forward.kernels.attention.sealed import read_row, square_of
from npu_forward.kernels.attention.softmax import NO_LOGIT, save_states
from npu_forward.kernels.attention.store import put_transposed
from npu_forward.kernels.attention.tiles import TILE, carve, key_packing, list_queries, no_sums, stored_block
from npu_forward.kernels.program.buffers import ceil_div
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.dots import tile_of
from npu_forward.kernels.vector.lanes import convert, exp2, full, keep_between, lane_max, lane_sum, maximum
from npu_forward.kernels.vector.memory import CACHE_LINE, load, load_wide, pointer_to, prefetch, store, store_rows
from npu_forward.kernels.vector.pairs import RUN, accumulate_runs, repeated, run_sums
from npu_forward.kernels.vector.types import LANES

MAX_SLOTS = 1 << 18  # the estimate takes a float of the thread's scratch for each
_RUNS = SPARSE_BLOCK // RUN  # of queries in a block, and equally of keys
_PARTS = SPARSE_BLOCK // BLOCK  # blocks of the cache in one sparse block
_STRETCH = LANES * RUN  # keys that give one vector of estimates
_MASSES = LANES * _RUNS  # estimates that give one vector of masses
_PREFETCH_BLOCKS = 4
_BELOW_EVERY_MASS = -1  # as the bits of a float
_HIGHEST_BIT = 30  # of a positive float


class Selection(NamedTuple):
    threshold: float
    kept: Pointer  # uint8 (blocks of queries in the pass, heads, MAX_SLOTS / SPARSE_BLOCK): the chosen blocks


@compiled
def _multiply_runs(sums: Any, runs: Pointer, block: int, ahead: int, shape: HeadShape, packing: Any) -> Any:
    """Add the products of transposed queries and one block's keys to `sums`, and prefetch the block at `ahead`."""
    for index in range(shape.padded_size // CHANNELS):
        square = square_of(block, KEY_SIDE, index, shape, packing)
        codes_offset = square[0] - block
        upcoming = pointer_to(np.uint8, ahead + codes_offset)
        for row in range(PAIRS):
            prefetch(upcoming + row * 2 * CACHE_LINE)
            prefetch(upcoming + (row * 2 + 1) * CACHE_LINE)
            channel_pair = runs + (index * PAIRS + row) * 2 * SPARSE_BLOCK
            sums = accumulate_runs(sums, channel_pair, read_row(square, row, packing))
    return sums


@compiled
def _transpose_queries(queries: Queries, runs: Pointer, scales: Pointer, shape: HeadShape) -> None:
    """Lay out a block's queries like keys, with each run reversed. The scales include the mean over a run."""
    for query in range(SPARSE_BLOCK):
        reversed_place = query ^ (RUN - 1)
        put_transposed(runs, SPARSE_BLOCK, reversed_place, queries.codes + query * shape.padded_size, shape)
        scales[reversed_place] = queries.scales[query] / RUN


@compiled
def _estimate(
    estimates: Pointer, width: int, scratch: Pointer, queries: Queries, layer: Layer, sealed: Any, kv_head: int
) -> None:
    """Write (`_RUNS`, width) mean logits. Earlier keys are read as stored, and the block's own at 16 bits."""
    shape, span = layer.shape, span_of(layer, queries.row)
    own = slot_of(span, queries.row) // BLOCK  # the first of the cache's blocks that the queries lie in
    end = own + _PARTS
    scales = scratch
    key_scales = scales + SPARSE_BLOCK
    products = pointer_to(np.int32, key_scales + _STRETCH)  # (_RUNS, _STRETCH)
    runs = pointer_to(np.int16, products + _RUNS * _STRETCH)
    _transpose_queries(queries, runs, scales, shape)
    for first in range(0, end, _STRETCH // BLOCK):
        for index in range(first, min(first + _STRETCH // BLOCK, end)):
            ahead = stored_block(layer, sealed, span, min(index + _PREFETCH_BLOCKS, own), kv_head)
            prefetch(scales_of(ahead, KEY_SIDE))
            prefetch(scales_of(ahead, KEY_SIDE) + LANES)
            block = stored_block(layer, sealed, span, index, kv_head)
            if index >= own:
                block = plain_block(layer, span, index, kv_head)
            column = (index - first) * BLOCK
            store(key_scales + column, load_wide(scales_of(block, KEY_SIDE), BLOCK))
            for run in range(0, _RUNS, TILE):
                sums = tile_of(TILE, no_sums())
                tile_runs = runs + run * 2 * RUN
                if sealed is not None and index < own:
                    sums = _multiply_runs(sums, tile_runs, block, ahead, shape, key_packing(sealed))
                else:
                    sums = _multiply_runs(sums, tile_runs, block, ahead, shape, None)
                store_rows(products + run * _STRETCH + column, _STRETCH, sums)
        for run in range(_RUNS):
            query_scales = repeated(load_wide(scales + run * RUN, RUN), _STRETCH)
            logits = convert(np.float32, load_wide(products + run * _STRETCH, _STRETCH))
            logits = logits * load_wide(key_scales, _STRETCH) * query_scales
            store(estimates + run * width + first * BLOCK // RUN, run_sums(logits, RUN))


@compiled
def _add_up_masses(masses: Pointer, estimates: Pointer, width: int, diagonal: int) -> None:
    """Take the softmax of each run of queries over the keys that it sees, and add that up by block of keys.

    `diagonal` is the block of keys that the queries lie in.
    """
    for at in range(0, width // _RUNS, LANES):
        store(masses + at, full(0.0))
    for run in range(_RUNS):
        row = estimates + run * width
        end = diagonal * _RUNS + run + 1  # one past the queries' own run
        peaks, total = full(NO_LOGIT), full(0.0)
        for at in range(0, end, LANES):
            peaks = maximum(peaks, keep_between(load(row + at), 0, end - at, NO_LOGIT))
        peak = lane_max(peaks)
        for at in range(0, width, LANES):
            powers = keep_between(exp2(load(row + at) - peak), 0, end - at, 0.0)
            store(row + at, powers)
            total += powers
        inverse = np.float32(1) / lane_sum(total)
        for at in range(0, width // _RUNS, LANES):
            store(masses + at, load(masses + at) + run_sums(load_wide(row + at * _RUNS, _MASSES), _RUNS) * inverse)


@compiled
def _mass_above(masses: Pointer, diagonal: int, bits: int) -> float:
    """The mass of the first block, the diagonal one, and every other whose mass as an integer is above `bits`."""
    total = np.float64(masses[0]) + masses[diagonal]
    for block in range(1, diagonal):
        total += masses[block] if pointer_to(np.int32, masses)[block] > bits else 0
    return float(total)


@compiled
def _choose(kept: Pointer, masses: Pointer, diagonal: int, threshold: float) -> None:
    """Keep the first and the diagonal block, then others by falling mass until their share reaches `threshold`.

    Floats above 0 sort like their bits, so bisecting those finds the lightest block to keep in linear time.
    """
    goal = threshold * _mass_above(masses, diagonal, _BELOW_EVERY_MASS)
    lightest = 0
    for bit in range(_HIGHEST_BIT, -1, -1):
        candidate = lightest | (1 << bit)
        if _mass_above(masses, diagonal, candidate - 1) >= goal:
            lightest = candidate
    total = _mass_above(masses, diagonal, lightest)
    kept[0] = kept[diagonal] = 1
    for block in range(1, diagonal):
        bits = pointer_to(np.int32, masses)[block]
        if bits == lightest:  # of blocks that tie, the earliest are kept until the goal is reached
            kept[block] = total < goal
            total += masses[block]
        else:
            kept[block] = bits > lightest


@compiled
def _gather_queries(scratch: Pointer, layer: Layer, row: int, head: int) -> Queries:
    """Copy one head's scales and queries out of its group's, to the start of `scratch`."""
    shape, size = layer.shape, layer.shape.padded_size
    kv_head, member = divmod(head, shape.group)
    grouped = queries_of(layer, kv_head, row, SPARSE_BLOCK, 0)
    codes = pointer_to(np.int16, scratch + SPARSE_BLOCK)
    for query in range(SPARSE_BLOCK):
        index = query * shape.group + member
        scratch[query] = grouped.scales[index]
        for at in range(0, size, CHANNELS):
            store(codes + query * size + at, load_wide(grouped.codes + index * size + at, CHANNELS))
    return Queries(codes, scratch, SPARSE_BLOCK, row, head, 0)


@compiled
def attend_sparsely(
    task: int, scratch: Pointer, layer: Layer, plan: WorkList, sealed: Any, selection: Selection
) -> None:
    """One head of one block of queries."""
    shape = layer.shape
    head, item = divmod(task, plan.sparse_count[0])
    row, kv_head = plan.sparse_rows[item], head // shape.group
    span = span_of(layer, row)
    diagonal = slot_of(span, row) // SPARSE_BLOCK
    queries = _gather_queries(scratch, layer, row, head)
    scratch += SPARSE_BLOCK + SPARSE_BLOCK * shape.padded_size // 2  # past the gathered scales and codes

    width = ceil_div(diagonal + 1, LANES) * _MASSES  # estimates for each run of queries
    masses = scratch + _RUNS * width
    kept = selection.kept + (item * shape.kv_heads * shape.group + head) * (MAX_SLOTS // SPARSE_BLOCK)
    _estimate(scratch, width, masses, queries, layer, sealed, kv_head)
    _add_up_masses(masses, scratch, width, diagonal)
    _choose(kept, masses, diagonal, selection.threshold)

    work = carve(scratch, shape)
    blocks = (diagonal + 1) * _PARTS
    listed = 0
    for block in range(blocks):
        if kept[block // _PARTS]:
            work.blocks[listed] = stored_block(layer, sealed, span, block, kv_head)
            listed += 1
    for padding in range(listed, listed + 2 * SEGMENT_BLOCKS):  # the kernel prefetches past the last segment
        work.blocks[padding] = work.blocks[listed - 1]
    dropped_slots = (blocks - listed) * BLOCK  # the queries move this far forward in the shortened sequence
    list_queries(work, layer, sealed, kv_head, row, SPARSE_BLOCK, 1, 0, dropped_slots)
    sweep(work, queries, ceil_div(listed, SEGMENT_BLOCKS), shape, sealed, None)
    save_states(work, plan, shape, plan.results[row * RESULT + FIRST_STATE], SPARSE_BLOCK, head, 1)
