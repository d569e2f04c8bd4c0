"""Encodes queries, keys and values as int16 with one scale each, such that no int32 sum of products can wrap."""

import math

import numpy as np

from npu_forward.kernels.attention.pages import (
    BLOCK,
    CHANNELS,
    FIRST_SLOT,
    KEY_SIDE,
    ROW,
    ROWS,
    SQUARE,
    VALUE_SIDE,
    HeadShape,
    Layer,
    codes_of,
    plain_block,
    query_index,
    scales_of,
    slot_of,
    span_of,
)
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import absolute, full, lane_max, lane_sum, maximum, multiply_add, round_to
from npu_forward.kernels.vector.memory import CACHE_LINE, load_first, pointer_to, prefetch_to_write, store
from npu_forward.kernels.vector.pairs import store_spaced
from npu_forward.kernels.vector.types import LANES, Vector

# The Euclidean lengths that queries and keys are scaled to.
# By Cauchy-Schwarz, q . k fits int32 even if quantising makes the key 2.7 times as long.
QUERY_LENGTH, KEY_LENGTH = 32_760, 24_000
VALUE_PEAK = 8150  # the code of a value's largest channel
VALUE_LIMIT = 8191  # quantising adds at most half of an 8-bit step to the peak
_TINY = 1e-18  # keeps the scale of a vector of zeros above 0


@compiled
def _codes(values: Pointer, at: int, inverse: float, shape: HeadShape) -> Vector:
    return round_to(np.int16, load_first(values + at, shape.size - at) * inverse)


@compiled
def _encode_by_length(values: Pointer, length: int, codes: Pointer, shape: HeadShape) -> float:
    """Write a head's codes, as a vector of this Euclidean length, and return their scale."""
    squares = full(0.0)
    for at in range(0, shape.size, LANES):
        part = load_first(values + at, shape.size - at)
        squares = multiply_add(part, part, squares)
    scale = max(math.sqrt(lane_sum(squares)), _TINY) * (1 / length)
    inverse = 1 / scale
    for at in range(0, shape.padded_size, LANES):
        store(codes + at, _codes(values, at, inverse, shape))
    return scale


@compiled
def put_transposed(target: Pointer, slots: int, slot: int, codes: Pointer, shape: HeadShape) -> None:
    """Write one vector's codes into int16 (padded size / 2, slots, 2)."""
    pairs, source = pointer_to(np.int32, target) + slot, pointer_to(np.int32, codes)
    for first in range(0, shape.padded_size // 2, LANES):
        for pair in range(LANES):
            pairs[(first + pair) * slots] = source[first + pair]


@compiled
def put_query(layer: Layer, row: int, head: int, query: Pointer) -> None:
    shape, rows = layer.shape, layer.rows
    kv_head, member = divmod(head, shape.group)
    index = query_index(layer, kv_head, row, member)
    scale = _encode_by_length(query, QUERY_LENGTH, rows.queries + index * shape.padded_size, shape)
    rows.query_scales[index] = scale * layer.logit_scale


@compiled
def _prefetch_share(block: int, slot: int, shape: HeadShape) -> None:
    """Start fetching a part of a block that is about to be written. The slots of a block cover all the parts."""
    first, end = shape.head_bytes * slot // BLOCK, shape.head_bytes * (slot + 1) // BLOCK
    for at in range(first, end, CACHE_LINE):
        prefetch_to_write(pointer_to(np.int8, block) + at)


@compiled
def _put_value(block: int, slot: int, value: Pointer, shape: HeadShape) -> None:
    peaks = full(_TINY)
    for at in range(0, shape.size, LANES):
        peaks = maximum(peaks, absolute(load_first(value + at, shape.size - at)))
    peak = lane_max(peaks)
    scales_of(block, VALUE_SIDE)[slot] = peak * (1 / VALUE_PEAK)
    inverse = np.float32(VALUE_PEAK) / peak
    # Two slots share a row of each square, with their channels interleaved.
    row, lane = divmod(slot, 2)
    codes = codes_of(block, VALUE_SIDE, shape) + row * ROW + lane
    for at in range(0, shape.padded_size, LANES):
        square, channel = divmod(at, CHANNELS)
        store_spaced(codes + square * SQUARE + 2 * channel, _codes(value, at, inverse, shape))


@compiled
def put_key_value(layer: Layer, row: int, kv_head: int, key: Pointer, value: Pointer, spare: Pointer) -> None:
    """Write a row's key and value into its slot. `spare` is scratch for one head."""
    shape, span = layer.shape, span_of(layer, row)
    index, slot = divmod(slot_of(span, row), BLOCK)
    block = plain_block(layer, span, index, kv_head)
    reaches_next_block = span[FIRST_SLOT] + span[ROWS] > (index + 1) * BLOCK
    if reaches_next_block:
        _prefetch_share(plain_block(layer, span, index + 1, kv_head), slot, shape)
    key_codes = pointer_to(np.int16, spare)
    scales_of(block, KEY_SIDE)[slot] = _encode_by_length(key, KEY_LENGTH, key_codes, shape)
    _put_value(block, slot, value, shape)
    put_transposed(codes_of(block, KEY_SIDE, shape), BLOCK, slot, key_codes, shape)
