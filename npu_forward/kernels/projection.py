"""Both ends of a launch: floats are smoothed, rotated and quantised on the way in, and sums scaled on the way out.

The rotation is an orthogonal matrix on the input axis, applied to weights and activations alike, which spreads
outliers so that one scale per row is enough. A width of `parts * 2**n` gets random signs, a Hadamard transform
within each part, and a small dense matrix across the parts.
"""

from typing import NamedTuple

import numpy as np

from npu_forward.kernels.compiler import Pointer, compiled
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
from npu_forward.kernels.vector.memory import load, load_wide, store
from npu_forward.kernels.vector.types import LANES, Vector
from npu_forward.kernels.weights import PANEL


class Rotation(NamedTuple):
    channel_scales: Pointer  # float32 (width,): the signs, times or over the smoothing vector
    mix: Pointer  # float32 (parts, parts): orthogonal, over the square root of a part's width
    parts: int
    width: int


class Input(NamedTuple):
    """Where a host step leaves its rows for the next launch."""

    rotation: Rotation
    codes: Pointer  # int8 (rows, width)
    scales: Pointer  # float32 (rows,)
    floats: Pointer  # float32 (rows, width): the rows before smoothing, for calibration
    shows_floats: int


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
    channel = matrix * output.width + column
    return multiply_add(
        sums * output.row_scales[row], load(output.column_scales + channel), load(output.bias + channel)
    )


@compiled
def _hadamard(values: Pointer, rotation: Rotation) -> None:
    for at in range(0, rotation.width, PANEL):
        block = load_wide(values + at, PANEL) * load_wide(rotation.channel_scales + at, PANEL)
        block = butterfly(butterfly(butterfly(block, 1), 2), 4)
        store(values + at, butterfly(butterfly(butterfly(block, 8), 16), 32))
    distance = PANEL
    while distance * rotation.parts < rotation.width:
        for half in range(0, rotation.width // 2, PANEL):
            pair = values + half + (half & -distance)
            low, high = load_wide(pair, PANEL), load_wide(pair + distance, PANEL)
            store(pair, low + high)
            store(pair + distance, low - high)
        distance *= 2


@compiled
def rotate(values: Pointer, rotated: Pointer, rotation: Rotation) -> float:
    """Rotate a row into `rotated`, destroying `values`, and return its largest magnitude."""
    _hadamard(values, rotation)
    part_width = rotation.width // rotation.parts
    largest = full_wide(0.0, PANEL)
    for part in range(rotation.parts):
        factors = rotation.mix + part * rotation.parts
        for block in range(part_width // PANEL):
            mixed = full_wide(0.0, PANEL)
            for source in range(rotation.parts):
                values_there = load_wide(values + source * part_width + block * PANEL, PANEL)
                mixed = multiply_add(values_there, factors[source], mixed)
            store(rotated + part * part_width + block * PANEL, mixed)
            largest = maximum(largest, absolute(mixed))
    peak: float = lane_max(largest)
    return peak


@compiled
def write_input(target: Input, row: int, values: Pointer) -> None:
    """Hand a row of floats, zero past its true width, to the next launch. Overwrites twice the padded width."""
    width = target.rotation.width
    if target.shows_floats:
        for at in range(0, width, LANES):
            store(target.floats + row * width + at, load(values + at))
    rotated = values + width
    scale = np.float32(max(rotate(values, rotated, target.rotation), 1e-30) / 127)
    target.scales[row] = scale
    inverse = np.float32(1) / scale
    for at in range(0, width, LANES):
        store(target.codes + row * width + at, round_to(np.int8, load(rotated + at) * inverse))


@compiled
def quantise_row(row: int, scratch: Pointer, rows: Pointer, target: Input) -> None:
    """The step for floats (rows, padded width) that need nothing else done to them."""
    width = target.rotation.width
    for at in range(0, width, LANES):
        store(scratch + at, load(rows + row * width + at))
    write_input(target, row, scratch)


@compiled
def scale_row(row: int, _scratch: Pointer, output: Output, floats: Pointer) -> None:
    """The step that writes a result as floats (rows, padded width). They may overlay the sums."""
    for at in range(0, output.width, LANES):
        store(floats + row * output.width + at, read_output(output, row, at))
