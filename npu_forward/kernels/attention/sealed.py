"""The 8-bit and 4-bit forms of a block.

A block is written at 16 bits, and sealed once, when its last slot fills. A query always reads its own block at 16
bits and the earlier ones sealed, so its result does not depend on where a chunk ended.

A sealed block keeps the scales, and holds each int16 code as `low + step * small code`. Keys and values each have:

    ranges  int16 (groups, 1 or 2, 32)   steps and then, unless symmetric, lows: one for each slot, or each channel
    codes   uint8 (squares, PAIRS, ROW)   or ROW / 2, with the first half of a row in the high nibbles
"""

from typing import Any, NamedTuple

import numpy as np

from npu_forward.kernels.attention.pages import (
    BLOCK,
    CHANNELS,
    KEY_SIDE,
    PAIRS,
    ROW,
    SCALE_BYTES,
    SEALED_TABLE,
    SQUARE,
    VALUE_SIDE,
    HeadShape,
    Layer,
    codes_of,
    head_index,
    plain_block,
    scales_of,
    slot_of,
    span_of,
)
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import convert, full_wide, lane_max, maximum, minimum, reinterpret, round_to
from npu_forward.kernels.vector.memory import address_of, load_wide, pointer_to, store
from npu_forward.kernels.vector.pairs import doubled, evens, joined, lower_half, odds, repeated, upper_half
from npu_forward.kernels.vector.types import Vector

_RANGES = 32  # steps in a group
_SYMMETRIC_PEAK = 127
_BOTH_SCALES = 2 * BLOCK


class Packing(NamedTuple):
    """Of the keys or the values. A switch is 1 or None, so that each format gets code without the others'."""

    nibbles: int | None
    symmetric: int | None
    by_column: int | None  # a range serves one pair of lanes in every row, not one lane of each pair in one row
    group_squares: int
    group_bytes: int
    ranges: int  # offsets in a head's block
    codes: int


class SealedFormat(NamedTuple):
    keys: Packing
    values: Packing
    head_bytes: int

    @classmethod
    def of(cls, shape: HeadShape, bits: int, symmetric: bool, keys_by_channel: bool, group: int) -> "SealedFormat":
        """`group` channels of a token share a range: a multiple of `CHANNELS` that divides the head, or 0 for all."""
        sides, end, squares = [], SCALE_BYTES, shape.padded_size // CHANNELS
        for channels, by_column in (CHANNELS if keys_by_channel else group, not keys_by_channel), (group, False):
            group_squares, group_bytes = channels // CHANNELS or squares, _RANGES * (2 if symmetric else 4)
            codes = end + squares // group_squares * group_bytes
            switches = (1 if switch else None for switch in (bits == 4, symmetric, by_column))
            sides.append(Packing._make((*switches, group_squares, group_bytes, end, codes)))
            end = codes + squares * SQUARE * bits // 8
        return cls(sides[0], sides[1], end)


class Sealed(NamedTuple):
    format: SealedFormat
    pool: Pointer  # uint8 (pages, kv_heads, head bytes)


@compiled
def sealed_block(layer: Layer, sealed: Sealed, span: Pointer, block: int, kv_head: int) -> int:
    index = head_index(layer, span[SEALED_TABLE], block, kv_head)
    address: int = address_of(sealed.pool) + index * sealed.format.head_bytes
    return address


@compiled
def _spread(ranges: Pointer, row: int, packing: Packing) -> Vector:
    """The steps, or the lows, of each lane of a row."""
    if packing.by_column is not None:
        return doubled(load_wide(ranges, _RANGES))
    return reinterpret(np.int16, repeated(load_wide(pointer_to(np.int32, ranges) + row, 1), _RANGES))


@compiled
def _steps_and_lows(ranges: Pointer, row: int, packing: Packing) -> tuple[Vector, Vector]:
    steps = _spread(ranges, row, packing)
    if packing.symmetric is not None:
        return steps, steps * -_SYMMETRIC_PEAK
    return steps, _spread(ranges + _RANGES, row, packing)


@compiled
def square_of(block: int, side: int, index: int, shape: HeadShape, packing: Any) -> tuple[int, int]:
    """The addresses of a square's codes and ranges. `packing` is None for a block at 16 bits."""
    if packing is None:
        return address_of(codes_of(block, side, shape) + index * SQUARE), 0
    codes = block + packing.codes + index * (SQUARE if packing.nibbles is None else SQUARE // 2)
    return codes, block + packing.ranges + index // packing.group_squares * packing.group_bytes


@compiled
def read_row(square: tuple[int, int], row: int, packing: Any) -> Vector:
    """`ROW` int16 codes, in any format."""
    if packing is None:
        return load_wide(pointer_to(np.int16, square[0]) + row * ROW, ROW)
    if packing.nibbles is None:
        small = convert(np.int16, load_wide(pointer_to(np.uint8, square[0]) + row * ROW, ROW))
    else:
        both = convert(np.int16, load_wide(pointer_to(np.uint8, square[0]) + row * _RANGES, _RANGES))
        small = joined(both >> 4, both & 15)
    steps, lows = _steps_and_lows(pointer_to(np.int16, square[1]), row, packing)
    return small * steps + lows


@compiled
def _find_extremes(source: Pointer, packing: Packing, highs: Pointer, depths: Pointer) -> None:
    """The largest code, and the negated smallest, of each range in the group at `source`."""
    all_high = all_low = convert(np.float32, load_wide(source, ROW))
    for row in range(PAIRS):
        high = low = convert(np.float32, load_wide(source + row * ROW, ROW))
        for square in range(1, packing.group_squares):
            codes = convert(np.float32, load_wide(source + square * SQUARE + row * ROW, ROW))
            high, low = maximum(high, codes), minimum(low, codes)
        if packing.by_column is not None:
            all_high, all_low = maximum(all_high, high), minimum(all_low, low)
        else:
            highs[2 * row], highs[2 * row + 1] = lane_max(evens(high)), lane_max(odds(high))
            depths[2 * row], depths[2 * row + 1] = lane_max(evens(0.0 - low)), lane_max(odds(0.0 - low))
    if packing.by_column is not None:
        store(highs, maximum(evens(all_high), odds(all_high)))
        store(depths, 0.0 - minimum(evens(all_low), odds(all_low)))


@compiled
def _pack(source: Pointer, block: int, shape: HeadShape, packing: Packing, scratch: Pointer) -> None:
    levels = 255 if packing.nibbles is None else 15
    for index in range(shape.padded_size // CHANNELS):
        square = square_of(block, 0, index, shape, packing)
        codes, ranges = pointer_to(np.uint8, square[0]), pointer_to(np.int16, square[1])
        if index % packing.group_squares == 0:
            _find_extremes(source + index * SQUARE, packing, scratch, scratch + _RANGES)
            for at in range(_RANGES):
                high, depth = int(scratch[at]), int(scratch[_RANGES + at])
                if packing.symmetric is None:
                    ranges[at], ranges[_RANGES + at] = max(-(-(high + depth) // levels), 1), -depth
                else:
                    ranges[at] = max(-(-max(high, depth) // _SYMMETRIC_PEAK), 1)
        for row in range(PAIRS):
            steps, lows = _steps_and_lows(ranges, row, packing)
            above = convert(np.float32, load_wide(source + index * SQUARE + row * ROW, ROW)) - convert(np.float32, lows)
            small = round_to(np.uint8, above / convert(np.float32, steps))
            if packing.nibbles is None:
                store(codes + row * ROW, small)
            else:
                store(codes + row * _RANGES, lower_half(small) << 4 | upper_half(small))


@compiled
def _share_one_scale(keys: Pointer, scales: Pointer, shape: HeadShape, rescaled: Pointer) -> None:
    """Put a block's keys on the largest of their scales, so that a channel's codes are comparable."""
    own = load_wide(scales, BLOCK)
    shared = lane_max(own)
    factors = doubled(own / shared)
    for at in range(0, shape.padded_size * BLOCK, ROW):
        store(rescaled + at, round_to(np.int16, convert(np.float32, load_wide(keys + at, ROW)) * factors))
    store(scales, full_wide(shared, BLOCK))


@compiled
def seal(row: int, scratch: Pointer, layer: Layer, sealed: Sealed) -> None:
    """Seal the block that this row fills, if it fills one."""
    shape, span = layer.shape, span_of(layer, row)
    index, slot = divmod(slot_of(span, row), BLOCK)
    for kv_head in range(shape.kv_heads if slot == BLOCK - 1 else 0):
        plain, block = plain_block(layer, span, index, kv_head), sealed_block(layer, sealed, span, index, kv_head)
        store(scales_of(block, KEY_SIDE), load_wide(scales_of(plain, KEY_SIDE), _BOTH_SCALES))
        keys = codes_of(plain, KEY_SIDE, shape)
        if sealed.format.keys.by_column is None:
            rescaled = pointer_to(np.int16, scratch + 2 * _RANGES)
            _share_one_scale(keys, scales_of(block, KEY_SIDE), shape, rescaled)
            keys = rescaled
        _pack(keys, block, shape, sealed.format.keys, scratch)
        _pack(codes_of(plain, VALUE_SIDE, shape), block, shape, sealed.format.values, scratch)
