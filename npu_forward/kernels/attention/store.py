"""Encodes queries, keys and values as int16 with one scale each, such that no int32 sum of products can wrap."""

import math

import numpy as np

from npu_forward.kernels.attention.pages import (
    BLOCK,
    CHANNELS,
    FIRST_ROW,
    FIRST_SLOT,
    SPAN,
    HeadShape,
    Layer,
    keys_of,
    scales_after,
    values_after,
)
from npu_forward.kernels.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import absolute, full, lane_max, lane_sum, maximum, multiply_add, round_to
from npu_forward.kernels.vector.memory import load_first, pointer_to, store
from npu_forward.kernels.vector.types import LANES

_CODE_LENGTH = 32_760  # Euclidean, of a query or key: by Cauchy-Schwarz, q . k stays near 2**30
VALUE_PEAK = 8191
_TINY = 1e-18


@compiled
def _encode(values: Pointer, scale: float, codes: Pointer, shape: HeadShape) -> None:
    inverse = 1 / scale
    for at in range(0, shape.padded_size, LANES):
        store(codes + at, round_to(np.int16, load_first(values + at, shape.size - at) * inverse))


@compiled
def _encode_by_length(values: Pointer, codes: Pointer, shape: HeadShape) -> float:
    squares = full(0.0)
    for at in range(0, shape.size, LANES):
        part = load_first(values + at, shape.size - at)
        squares = multiply_add(part, part, squares)
    scale = max(math.sqrt(lane_sum(squares)), _TINY) * (1 / _CODE_LENGTH)
    _encode(values, scale, codes, shape)
    return scale


@compiled
def _encode_by_peak(values: Pointer, codes: Pointer, shape: HeadShape) -> float:
    peaks = full(_TINY)
    for at in range(0, shape.size, LANES):
        peaks = maximum(peaks, absolute(load_first(values + at, shape.size - at)))
    scale: float = lane_max(peaks) * (1 / VALUE_PEAK)
    _encode(values, scale, codes, shape)
    return scale


@compiled
def put_query(layer: Layer, row: int, head: int, query: Pointer) -> None:
    shape, rows = layer.shape, layer.rows
    index = head // shape.group * rows.capacity + row * shape.group + head % shape.group
    scale = _encode_by_length(query, rows.queries + index * shape.padded_size, shape)
    rows.query_scales[index] = scale * layer.logit_scale


@compiled
def put_key_value(layer: Layer, row: int, kv_head: int, key: Pointer, value: Pointer, spare: Pointer) -> None:
    """Write a row's key and value into its slot. `spare` is scratch for one head."""
    shape = layer.shape
    span = layer.rows.spans + layer.rows.span_of[row] * SPAN
    block, slot = divmod(span[FIRST_SLOT] + row - span[FIRST_ROW], BLOCK)
    keys = keys_of(layer, span, block, kv_head)
    values = values_after(keys, shape)
    codes = pointer_to(np.int16, spare)

    scales_after(keys, shape)[slot] = _encode_by_length(key, codes, shape)
    for pair in range(shape.padded_size // 2):
        pointer_to(np.int32, keys)[pair * BLOCK + slot] = pointer_to(np.int32, codes)[pair]

    scales_after(values, shape)[slot] = _encode_by_peak(value, codes, shape)
    for first in range(0, shape.padded_size, CHANNELS):
        target = values + first * BLOCK + slot // 2 * 2 * CHANNELS + slot % 2
        for channel in range(CHANNELS):
            target[2 * channel] = codes[first + channel]
