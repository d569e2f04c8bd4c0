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
    VALUE_SIDE,
    HeadShape,
    Layer,
    codes_of,
    plain_block,
    scales_of,
    slot_of,
    span_of,
)
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import absolute, full, lane_max, lane_sum, maximum, multiply_add, round_to
from npu_forward.kernels.vector.memory import CACHE_LINE, load_first, pointer_to, prefetch_to_write, store
from npu_forward.kernels.vector.pairs import store_spaced
from npu_forward.kernels.vector.types import LANES, Vector

# Euclidean lengths. By Cauchy-Schwarz, q . k fits int32 even if quantising makes the key 2.7 times as long.
QUERY_LENGTH, KEY_LENGTH = 32_760, 24_000
VALUE_PEAK = 8150
VALUE_LIMIT = 8191  # quantising adds at most half of an 8-bit step to the peak
_TINY = 1e-18


@compiled
def _codes(values: Pointer, at: int, inverse: float, shape: HeadShape) -> Vector:
    return round_to(np.int16, load_first(values + at, shape.size - at) * inverse)


@compiled
def _encode_by_length(values: Pointer, length: int, codes: Pointer, shape: HeadShape) -> float:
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
    index = kv_head * rows.capacity + row * shape.group + member
    scale = _encode_by_length(query, QUERY_LENGTH, rows.queries + index * shape.padded_size, shape)
    rows.query_scales[index] = scale * layer.logit_scale


@compiled
def put_key_value(layer: Layer, row: int, kv_head: int, key: Pointer, value: Pointer, spare: Pointer) -> None:
    """Write a row's key and value into its slot. `spare` is scratch for one head."""
    shape, span = layer.shape, span_of(layer, row)
    index, slot = divmod(slot_of(span, row), BLOCK)
    block, codes = plain_block(layer, span, index, kv_head), pointer_to(np.int16, spare)
    if span[FIRST_SLOT] + span[ROWS] > (index + 1) * BLOCK:  # each slot claims its share of the pass's next block
        ahead = pointer_to(np.int8, plain_block(layer, span, index + 1, kv_head))
        for at in range(shape.head_bytes * slot // BLOCK, shape.head_bytes * (slot + 1) // BLOCK, CACHE_LINE):
            prefetch_to_write(ahead + at)
    scales_of(block, KEY_SIDE)[slot] = _encode_by_length(key, KEY_LENGTH, codes, shape)

    peaks = full(_TINY)
    for at in range(0, shape.size, LANES):
        peaks = maximum(peaks, absolute(load_first(value + at, shape.size - at)))
    peak = lane_max(peaks)
    scales_of(block, VALUE_SIDE)[slot] = peak * (1 / VALUE_PEAK)
    values, inverse = codes_of(block, VALUE_SIDE, shape) + slot // 2 * ROW + slot % 2, np.float32(VALUE_PEAK) / peak
    for at in range(0, shape.padded_size, LANES):
        store_spaced(values + (at & -CHANNELS) * BLOCK + at % CHANNELS * 2, _codes(value, at, inverse, shape))

    put_transposed(codes_of(block, KEY_SIDE, shape), BLOCK, slot, codes, shape)
