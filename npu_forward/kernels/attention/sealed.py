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
from npu_forward.kernels.program.buffers import ceil_div
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import convert, full_wide, lane_max, maximum, minimum, reinterpret, round_to
from npu_forward.kernels.vector.memory import address_of, load_wide, pointer_to, store
from npu_forward.kernels.vector.pairs import doubled, evens, joined, lower_half, odds, repeated, upper_half
from npu_forward.kernels.vector.types import Vector

_RANGES = 32  # steps in a group
_SYMMETRIC_PEAK = 127
_BOTH_SCALES = 2 * BLOCK  # a block's key scales and value scales, which lie together
_NIBBLE_ROW = ROW // 2  # bytes in a row of 4-bit codes


class Packing(NamedTuple):
    """How a sealed block holds its keys, or its values.

    The first three fields are switches, 1 or None. None is a type of its own to Numba, so each format is compiled
    without the code of the others.
    """

    nibbles: int | None
    symmetric: int | None
    by_column: int | None  # set: a range serves a pair of lanes in every row. None: the even or odd lanes of one row.
    group_squares: int  # squares that share their ranges
    group_bytes: int  # of one group's ranges
    ranges: int  # the offset of the ranges in a head's block, in bytes
    codes: int  # and that of the codes


def _switch(is_on: bool) -> int | None:
    return 1 if is_on else None


class SealedFormat(NamedTuple):
    keys: Packing
    values: Packing
    head_bytes: int

    @classmethod
    def of(cls, shape: HeadShape, bits: int, symmetric: bool, keys_by_channel: bool, group: int) -> "SealedFormat":
        """`group` channels of a token share a range: a multiple of `CHANNELS` that divides the head, or 0 for all."""
        squares = shape.padded_size // CHANNELS
        code_bytes = squares * SQUARE * bits // 8
        step_bytes = _RANGES * 2
        group_bytes = step_bytes if symmetric else 2 * step_bytes

        def packing(offset: int, group_channels: int, by_column: bool) -> Packing:
            group_squares = group_channels // CHANNELS if group_channels else squares
            return Packing(
                nibbles=_switch(bits == 4),
                symmetric=_switch(symmetric),
                by_column=_switch(by_column),
                group_squares=group_squares,
                group_bytes=group_bytes,
                ranges=offset,
                codes=offset + squares // group_squares * group_bytes,
            )

        # Keys are transposed, so a column of theirs is a token.
        keys = packing(SCALE_BYTES, CHANNELS if keys_by_channel else group, by_column=not keys_by_channel)
        values = packing(keys.codes + code_bytes, group, by_column=False)
        return cls(keys, values, head_bytes=values.codes + code_bytes)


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
    even_and_odd = load_wide(pointer_to(np.int32, ranges) + row, 1)  # the row's two int16, as one lane
    return reinterpret(np.int16, repeated(even_and_odd, _RANGES))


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
    square_bytes = SQUARE if packing.nibbles is None else SQUARE // 2
    group = index // packing.group_squares
    return block + packing.codes + index * square_bytes, block + packing.ranges + group * packing.group_bytes


@compiled
def read_row(square: tuple[int, int], row: int, packing: Any) -> Vector:
    """One row of a square as `ROW` int16 codes, whatever its format."""
    codes, ranges = square
    if packing is None:
        return load_wide(pointer_to(np.int16, codes) + row * ROW, ROW)
    if packing.nibbles is None:
        small = convert(np.int16, load_wide(pointer_to(np.uint8, codes) + row * ROW, ROW))
    else:
        both = convert(np.int16, load_wide(pointer_to(np.uint8, codes) + row * _NIBBLE_ROW, _NIBBLE_ROW))
        small = joined(both >> 4, both & 15)
    steps, lows = _steps_and_lows(pointer_to(np.int16, ranges), row, packing)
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
def _write_ranges(source: Pointer, ranges: Pointer, packing: Packing, scratch: Pointer) -> None:
    """Choose the steps and lows that cover the codes of the group at `source`."""
    highs, depths = scratch, scratch + _RANGES
    _find_extremes(source, packing, highs, depths)
    largest_code = 255 if packing.nibbles is None else 15
    for at in range(_RANGES):
        high, depth = int(highs[at]), int(depths[at])
        if packing.symmetric is None:
            step = ceil_div(high + depth, largest_code)
            ranges[_RANGES + at] = -depth
        else:
            step = ceil_div(max(high, depth), _SYMMETRIC_PEAK)
        ranges[at] = max(step, 1)


@compiled
def _pack(source: Pointer, block: int, shape: HeadShape, packing: Packing, scratch: Pointer) -> None:
    """Write the 16-bit keys or values at `source` into a sealed block."""
    for index in range(shape.padded_size // CHANNELS):
        square = source + index * SQUARE
        codes_address, ranges_address = square_of(block, 0, index, shape, packing)  # the packing says which side
        codes, ranges = pointer_to(np.uint8, codes_address), pointer_to(np.int16, ranges_address)
        starts_group = index % packing.group_squares == 0
        if starts_group:
            _write_ranges(square, ranges, packing, scratch)
        for row in range(PAIRS):
            steps, lows = _steps_and_lows(ranges, row, packing)
            above_low = convert(np.float32, load_wide(square + row * ROW, ROW)) - convert(np.float32, lows)
            small = round_to(np.uint8, above_low / convert(np.float32, steps))
            if packing.nibbles is None:
                store(codes + row * ROW, small)
            else:
                store(codes + row * _NIBBLE_ROW, lower_half(small) << 4 | upper_half(small))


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
def seal(task: int, scratch: Pointer, layer: Layer, sealed: Sealed) -> None:
    """One KV head of one row. Seals the block that the row fills, if it fills one."""
    row, kv_head = divmod(task, layer.shape.kv_heads)
    shape, span = layer.shape, span_of(layer, row)
    index, slot = divmod(slot_of(span, row), BLOCK)
    if slot < BLOCK - 1:
        return
    plain = plain_block(layer, span, index, kv_head)
    block = sealed_block(layer, sealed, span, index, kv_head)
    store(scales_of(block, KEY_SIDE), load_wide(scales_of(plain, KEY_SIDE), _BOTH_SCALES))
    keys = codes_of(plain, KEY_SIDE, shape)
    if sealed.format.keys.by_column is None:  # a range then serves one channel of all the block's keys
        rescaled = pointer_to(np.int16, scratch + 2 * _RANGES)
        _share_one_scale(keys, scales_of(block, KEY_SIDE), shape, rescaled)
        keys = rescaled
    _pack(keys, block, shape, sealed.format.keys, scratch)
    _pack(codes_of(plain, VALUE_SIDE, shape), block, shape, sealed.format.values, scratch)
