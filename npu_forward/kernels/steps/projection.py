"""Both ends of a launch: floats are smoothed, rotated and quantised on the way in, and sums scaled on the way out.

The rotation is an orthogonal matrix on the input axis, applied to weights and activations alike, which spreads
outliers so that one scale per row is enough. A width of `parts * 2**n` gets random signs, a Hadamard transform
within each part, and a small dense matrix across the parts.
"""

from typing import NamedTuple

import numpy as np

from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.buffers import ceil_div
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.program.steps import Count, Step
from npu_forward.kernels.vector.lanes import (
    absolute,
    butterfly,
    convert,
    full_wide,
    lane_max,
    maximum,
    multiply_add,
    round_to,
)
from npu_forward.kernels.vector.memory import CACHE_LINE, load, load_wide, prefetch, prefetch_to_write, store
from npu_forward.kernels.vector.types import LANES, Vector
from npu_forward.weight_formats import BYTE_LIMIT

_COLUMNS_PER_TASK = 4096  # of `scale_columns`: one row of logits is wide enough to share among threads


class Rotation(NamedTuple):
    channel_scales: Pointer  # float32 (width,): the signs, times or over the smoothing vector
    mix: Pointer  # float32 (parts, parts): orthogonal, over the square root of a part's width
    parts: int
    width: int
    shifts: Pointer  # float32 (width,): added after the channel scales, to take out the channels' means


class Input(NamedTuple):
    """Where a host step leaves its rows for the next launch."""

    rotation: Rotation
    codes: Pointer  # int8 (rows, width)
    scales: Pointer  # float32 (rows,)
    floats: Pointer  # float32 (rows, width): the rows before smoothing, for calibration
    shows_floats: int
    limit: int = BYTE_LIMIT  # the largest code, which the weights' format sets


class Output(NamedTuple):
    """Where a host step finds the last launch's result."""

    sums: Pointer  # int32 (rows, width)
    row_scales: Pointer  # float32 (rows,)
    column_scales: Pointer  # float32 (matrices, width)
    bias: Pointer  # float32 (matrices, width)
    width: int


@compiled
def read_output(output: Output, row: int, column: int, matrix: int = 0) -> Vector:
    """`LANES` floats of the projection's result: the epilogue that every backend shares."""
    sums = convert(np.float32, load(output.sums + row * output.width + column))
    prefetch(output.sums + (row + 1) * output.width + column)
    channel = matrix * output.width + column
    return multiply_add(
        sums * output.row_scales[row], load(output.column_scales + channel), load(output.bias + channel)
    )


@compiled
def _hadamard(values: Pointer, rotation: Rotation) -> None:
    for at in range(0, rotation.width, PANEL):
        scales, shifts = load_wide(rotation.channel_scales + at, PANEL), load_wide(rotation.shifts + at, PANEL)
        block = multiply_add(load_wide(values + at, PANEL), scales, shifts)
        block = butterfly(butterfly(butterfly(block, 1), 2), 4)
        store(values + at, butterfly(butterfly(butterfly(block, 8), 16), 32))
    distance = PANEL
    while 4 * distance * rotation.parts <= rotation.width:  # two stages for each trip through memory
        for quarter in range(0, rotation.width // 4, PANEL):
            first = values + quarter + 3 * (quarter & -distance)
            a, b = load_wide(first, PANEL), load_wide(first + distance, PANEL)
            c, d = load_wide(first + 2 * distance, PANEL), load_wide(first + 3 * distance, PANEL)
            a, b, c, d = a + b, a - b, c + d, c - d
            store(first, a + c)
            store(first + distance, b + d)
            store(first + 2 * distance, a - c)
            store(first + 3 * distance, b - d)
        distance *= 4
    if distance * rotation.parts < rotation.width:
        for half in range(0, rotation.width // 2, PANEL):
            first = values + half + (half & -distance)
            a, b = load_wide(first, PANEL), load_wide(first + distance, PANEL)
            store(first, a + b)
            store(first + distance, a - b)


@compiled
def _mix(values: Pointer, rotated: Pointer, rotation: Rotation, part_width: int) -> Vector:
    """Mix one block of every part, three results at a time. Past the last part, the last is done again."""
    parts, largest = rotation.parts, full_wide(0.0, PANEL)
    for first in range(0, parts, 3):
        second, third = min(first + 1, parts - 1), min(first + 2, parts - 1)
        a = b = c = full_wide(0.0, PANEL)
        for source in range(parts):
            block = load_wide(values + source * part_width, PANEL)
            a = multiply_add(block, rotation.mix[first * parts + source], a)
            b = multiply_add(block, rotation.mix[second * parts + source], b)
            c = multiply_add(block, rotation.mix[third * parts + source], c)
        store(rotated + first * part_width, a)
        store(rotated + second * part_width, b)
        store(rotated + third * part_width, c)
        largest = maximum(maximum(largest, absolute(a)), maximum(absolute(b), absolute(c)))
    return largest


@compiled
def rotate(values: Pointer, rotated: Pointer, rotation: Rotation) -> float:
    """Rotate a row into `rotated`, which may be `values` if there is one part. Returns its largest magnitude."""
    _hadamard(values, rotation)
    part_width = rotation.width & -rotation.width
    largest = full_wide(0.0, PANEL)
    for at in range(0, part_width, PANEL):
        if rotation.parts == 1:
            block = load_wide(values + at, PANEL) * rotation.mix[0]
            store(rotated + at, block)
            largest = maximum(largest, absolute(block))
        else:
            largest = maximum(largest, _mix(values + at, rotated + at, rotation, part_width))
    peak: float = lane_max(largest)
    return peak


@compiled
def write_input(target: Input, row: int, values: Pointer) -> None:
    """Hand a row of floats, zero past its true width, to the next launch. Overwrites twice the padded width."""
    width = target.rotation.width
    if target.shows_floats:
        for at in range(0, width, LANES):
            store(target.floats + row * width + at, load(values + at))
    for at in range(0, 2 * width, CACHE_LINE):  # this row and the next: every core read them in the last launch
        prefetch_to_write(target.codes + row * width + at)
    rotated = values if target.rotation.parts == 1 else values + width
    scale = np.float32(max(rotate(values, rotated, target.rotation), 1e-30) / target.limit)
    target.scales[row] = scale
    inverse = np.float32(1) / scale
    for at in range(0, width, PANEL):
        store(target.codes + row * width + at, round_to(np.int8, load_wide(rotated + at, PANEL) * inverse))


@compiled
def quantise_row(row: int, scratch: Pointer, rows: Pointer, target: Input) -> None:
    """The step for floats (rows, padded width) that need nothing else done to them."""
    width = target.rotation.width
    for at in range(0, width, LANES):
        store(scratch + at, load(rows + row * width + at))
    write_input(target, row, scratch)


@compiled
def scale_columns(task: int, _scratch: Pointer, output: Output, floats: Pointer) -> None:
    row, part = divmod(task, ceil_div(output.width, _COLUMNS_PER_TASK))
    first = part * _COLUMNS_PER_TASK
    for at in range(first, min(first + _COLUMNS_PER_TASK, output.width), LANES):
        store(floats + row * output.width + at, read_output(output, row, at))


def scaling_step(output: Output, floats: Pointer, rows: Count) -> Step:
    """The step that writes a result as floats (rows, padded width). They may overlay the sums."""
    return Step(scale_columns, output, floats, over=rows, times=ceil_div(output.width, _COLUMNS_PER_TASK))
