"""Softmax within a segment, and the running state that joins segments.

A state is a query's weighted sum of values, its largest logit (the peak) and its denominator. `WorkList.states` holds
them in that order. `add_segment` and `join_states` join segments by the same operations, so the bits are the same
whether a row's segments go to one task or to several.
"""

from typing import Any

import numpy as np

from npu_forward.kernels.attention.pages import BLOCK, KEY_SIDE, SEGMENT, VALUE_SIDE, HeadShape, scales_of
from npu_forward.kernels.attention.plan import FIRST_STATE, RESULT, STATE_STRIDE, STATES, WorkList
from npu_forward.kernels.attention.store import VALUE_LIMIT
from npu_forward.kernels.attention.tiles import TILE, QueryTile, Work, block_at
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import (
    convert,
    exp2,
    full,
    full_wide,
    keep_between,
    maximum,
    multiply_add,
    round_to,
)
from npu_forward.kernels.vector.memory import load, load_wide, pointer_to, store, store_first
from npu_forward.kernels.vector.pairs import lower_half, run_maxima, run_sums, upper_half
from npu_forward.kernels.vector.powers import softmax_exp2
from npu_forward.kernels.vector.types import LANES, Vector

NO_LOGIT = -1e30  # finite, so that the difference of two is 0
# A segment's weights are scaled so that each fits int16, and their products with the values add up within int32.
_WEIGHT_PEAK = 32_760
_WEIGHT_TOTAL = 2**31 // VALUE_LIMIT - SEGMENT  # leaves room for every weight to round up
_LEAST_WEIGHT = 1e-30  # keeps the unit above 0 for a query that sees nothing of a segment
_PARTIALS = TILE * LANES  # floats in each of the three parts of `Work.partials`


@compiled
def seen_by(work: Work, tile: QueryTile, at: int) -> tuple[int, int]:
    """The slots that a tile's query sees, counted from the segment's first."""
    seen = work.seen + 2 * (tile.query + at)
    return seen[0] - tile.start, seen[1] - tile.start


@compiled
def is_partly_seen(block: int, first: int, end: int) -> bool:
    return block * BLOCK < first or (block + 1) * BLOCK > end


@compiled
def keep_seen(vector: Vector, block: int, first: int, end: int, otherwise: float) -> Vector:
    """Of a vector with a lane for each slot of a block, keep the segment's slots `first` to `end - 1`."""
    return keep_between(vector, first - block * BLOCK, end - block * BLOCK, otherwise)


@compiled
def scale_logits(work: Work, tile: QueryTile, query_scales: Pointer) -> Vector:
    """Turn the tile's int32 products into logits, and return each query's largest."""
    for at in range(tile.queries):
        logits, scale = work.logits + at * SEGMENT, query_scales[tile.query + at]
        first, end = seen_by(work, tile, at)
        peaks = full_wide(NO_LOGIT, BLOCK)
        for block in range(tile.first, tile.end):
            products = convert(np.float32, load_wide(pointer_to(np.int32, logits) + block * BLOCK, BLOCK))
            scaled = products * load_wide(scales_of(block_at(tile, block), KEY_SIDE), BLOCK) * scale
            if is_partly_seen(block, first, end):
                scaled = keep_seen(scaled, block, first, end, NO_LOGIT)
            store(logits + block * BLOCK, scaled)
            peaks = maximum(peaks, scaled)
        store(work.partials + at * LANES, maximum(lower_half(peaks), upper_half(peaks)))
    return run_maxima(load_wide(work.partials, _PARTIALS), LANES)


@compiled
def weigh(work: Work, tile: QueryTile, peaks: Vector) -> tuple[Vector, Vector]:
    """Turn logits into int16 weights on the values' codes. Returns each query's denominator, and its weights' unit."""
    store(work.factors, peaks)  # a vector cannot be indexed, so its lanes are read back from memory
    for at in range(tile.queries):
        logits, peak = work.logits + at * SEGMENT, work.factors[at]
        first, end = seen_by(work, tile, at)
        denominator = total = full_wide(0.0, BLOCK)
        largest = full_wide(_LEAST_WEIGHT, BLOCK)
        for block in range(tile.first, tile.end):
            powers = softmax_exp2(load_wide(logits + block * BLOCK, BLOCK) - peak)
            weights = powers * load_wide(scales_of(block_at(tile, block), VALUE_SIDE), BLOCK)
            if is_partly_seen(block, first, end):
                powers = keep_seen(powers, block, first, end, 0.0)
                weights = keep_seen(weights, block, first, end, 0.0)
            store(logits + block * BLOCK, weights)
            denominator += powers
            total += weights
            largest = maximum(largest, weights)
        partials = work.partials + at * LANES
        store(partials, lower_half(denominator) + upper_half(denominator))
        store(partials + _PARTIALS, lower_half(total) + upper_half(total))
        store(partials + 2 * _PARTIALS, maximum(lower_half(largest), upper_half(largest)))

    totals = run_sums(load_wide(work.partials + _PARTIALS, _PARTIALS), LANES)
    largests = run_maxima(load_wide(work.partials + 2 * _PARTIALS, _PARTIALS), LANES)
    units = maximum(largests * (1 / _WEIGHT_PEAK), totals * (1 / _WEIGHT_TOTAL))
    store(work.factors, 1.0 / units)
    for at in range(tile.queries):
        inverse = work.factors[at]
        for slot in range(at * SEGMENT + tile.first * BLOCK, at * SEGMENT + tile.end * BLOCK, BLOCK):
            store(work.weights + slot, round_to(np.int16, load_wide(work.logits + slot, BLOCK) * inverse))
    return run_sums(load_wide(work.partials, _PARTIALS), LANES), units


@compiled
def clear_states(work: Work, queries: int, shape: HeadShape) -> None:
    for at in range(0, queries, LANES):
        store(work.peaks + at, full(NO_LOGIT))
        store(work.denominators + at, full(0.0))
    for at in range(0, queries * shape.padded_size, LANES):
        store(work.sums + at, full(0.0))


@compiled
def _joined(peak: Vector, denominator: Vector, next_peak: Vector, next_denominator: Vector) -> Any:
    """Join two states. Returns their peak and denominator, then the factor on the sum of each.

    Joining an empty state changes no bit of the other.
    """
    joint_peak = maximum(peak, next_peak)
    factor, next_factor = exp2(peak - joint_peak), exp2(next_peak - joint_peak)
    joint_denominator = multiply_add(denominator, factor, next_denominator * next_factor)
    return joint_peak, joint_denominator, factor, next_factor


@compiled
def add_segment(
    work: Work, tile: QueryTile, peaks: Vector, denominators: Vector, units: Vector, shape: HeadShape
) -> None:
    """Join `work.products`, times `units`, to the running states."""
    kept_peaks, kept_denominators = work.peaks + tile.query, work.denominators + tile.query
    peaks, denominators, old_factors, new_factors = _joined(
        load_wide(kept_peaks, TILE), load_wide(kept_denominators, TILE), peaks, denominators
    )
    store_first(kept_peaks, peaks, tile.queries)
    store_first(kept_denominators, denominators, tile.queries)
    store(work.factors, units)
    store(work.factors + LANES, old_factors)
    store(work.factors + 2 * LANES, new_factors)
    for at in range(tile.queries):
        unit = work.factors[at]
        old_factor, new_factor = work.factors[LANES + at], work.factors[2 * LANES + at]
        sums = work.sums + (tile.query + at) * shape.padded_size
        products = work.products + at * shape.padded_size
        for channel in range(0, shape.padded_size, BLOCK):
            segment = convert(np.float32, load_wide(products + channel, BLOCK)) * unit
            store(sums + channel, multiply_add(load_wide(sums + channel, BLOCK), old_factor, segment * new_factor))


@compiled
def _state(plan: WorkList, shape: HeadShape, index: int, head: int) -> Pointer:
    return plan.states + (index * shape.kv_heads * shape.group + head) * (shape.padded_size + LANES)


@compiled
def save_states(work: Work, plan: WorkList, shape: HeadShape, index: int, rows: int, head: int, heads: int) -> None:
    """Copy the task's running states into `plan.states[index : index + rows, head : head + heads]`."""
    size = shape.padded_size
    for offset in range(rows):
        for member in range(heads):
            state = _state(plan, shape, index + offset, head + member)
            query = offset * heads + member
            for at in range(0, size, BLOCK):
                store(state + at, load_wide(work.sums + query * size + at, BLOCK))
            state[size], state[size + 1] = work.peaks[query], work.denominators[query]


@compiled
def row_state(plan: WorkList, shape: HeadShape, row: int, head: int) -> Pointer:
    """A query's first piece. After `join_states` it is the query's whole state."""
    return _state(plan, shape, plan.results[row * RESULT + FIRST_STATE], head)


@compiled
def _totals_of(state: Pointer, shape: HeadShape) -> tuple[Vector, Vector]:
    """A stored state's peak and denominator, each in every lane."""
    return full(state[shape.padded_size]), full(state[shape.padded_size + 1])


@compiled
def join_states(plan: WorkList, shape: HeadShape, row: int, head: int) -> None:
    """Join a query's later pieces to its first, in order."""
    where, size = plan.results + row * RESULT, shape.padded_size
    state = row_state(plan, shape, row, head)
    peak, denominator = _totals_of(state, shape)
    for index in range(1, where[STATES]):
        piece = _state(plan, shape, where[FIRST_STATE] + index * where[STATE_STRIDE], head)
        piece_peak, piece_denominator = _totals_of(piece, shape)
        peak, denominator, factor, piece_factor = _joined(peak, denominator, piece_peak, piece_denominator)
        for at in range(0, size, LANES):
            store(state + at, multiply_add(load(state + at), factor, load(piece + at) * piece_factor))
    store_first(state + size, peak, 1)
    store_first(state + size + 1, denominator, 1)


@compiled
def final_totals(state: Pointer, shape: HeadShape, head: int, sinks: Pointer) -> tuple[Vector, Vector, Vector]:
    """A whole state's peak, its denominator and the factor on its sum, once the head's sink has joined it.

    `sinks` is None, or each head's base-2 logit for a key that has no value.
    """
    peak, denominator = _totals_of(state, shape)
    factor = full(1.0)
    if sinks is not None:
        peak, denominator, factor, _ = _joined(peak, denominator, full(sinks[head]), full(1.0))
    return peak, denominator, factor
