"""The fused steps between Whisper's launches. A task is one row, and model widths are whole panels."""

import math
from typing import NamedTuple

import numpy as np

from npu_forward.kernels.attention.pages import Layer
from npu_forward.kernels.attention.store import put_key_value, put_query
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.steps.projection import Input, Output, read_output, write_input
from npu_forward.kernels.vector.lanes import absolute, exp2, full, lane_sum, maximum, multiply_add
from npu_forward.kernels.vector.memory import load, load_first, store
from npu_forward.kernels.vector.types import LANES, Vector

_EPSILON = 1e-5


class Columns(NamedTuple):
    """The first column of the queries and of the keys in a launch's result, or -1 if it has none.

    The values follow the keys.
    """

    queries: int
    keys: int


@compiled
def gelu(value: Vector) -> Vector:
    """x * Phi(x) within 1e-6. The polynomial is log2 of the normal distribution's tail beyond |x|."""
    distance = absolute(value)
    tail = multiply_add(distance, -4.87634202e-4, 7.19441575e-3)
    tail = multiply_add(tail, distance, -5.21317356e-2)
    tail = multiply_add(tail, distance, -4.59620006e-1)
    tail = multiply_add(tail, distance, -1.15098229)
    tail = multiply_add(tail, distance, -1.00000509)
    return maximum(value, 0.0) - distance * exp2(tail)


@compiled
def patch_row(row: int, scratch: Pointer, frames: Pointer, step: int, length: int, target: Input) -> None:
    """A convolution as a launch: the input of a row is `length` floats of `frames`, from `row * step` on."""
    for at in range(0, target.rotation.width, LANES):
        store(scratch + at, load_first(frames + row * step + at, length - at))
    write_input(target, row, scratch)


@compiled
def activate_frame(row: int, _scratch: Pointer, convolved: Output, addends: Pointer, frames: Pointer) -> None:
    """GELU of a convolution's result, plus `addends` unless that is None."""
    for at in range(0, convolved.width, LANES):
        value = gelu(read_output(convolved, row, at))
        if addends is not None:
            value += load(addends + row * convolved.width + at)
        store(frames + row * convolved.width + at, value)


@compiled
def activate_row(row: int, scratch: Pointer, up: Output, target: Input) -> None:
    for at in range(0, up.width, LANES):
        store(scratch + at, gelu(read_output(up, row, at)))
    write_input(target, row, scratch)


@compiled
def norm_row(
    task: int, scratch: Pointer, branch: Output, hidden: Pointer, skipped: Pointer, gain: Pointer, target: Input
) -> None:
    """Add a branch's result, unless it is None, to the residual stream, and norm that for the next launch.

    The first `skipped[0]` rows are left out, and the others move up. The norm's bias is in the next launch's bias.
    """
    width = target.rotation.width
    row = task + skipped[0]
    residual = hidden + row * width
    total = full(0.0)
    for at in range(0, width, LANES):
        value = load(residual + at)
        if branch is not None:
            value += read_output(branch, row, at)
            store(residual + at, value)
        total += value
    mean = lane_sum(total) / np.float32(width)
    squares = full(0.0)
    for at in range(0, width, LANES):
        centred = load(residual + at) - mean
        squares = multiply_add(centred, centred, squares)
    inverse_deviation = 1 / math.sqrt(lane_sum(squares) / width + _EPSILON)
    for at in range(0, width, LANES):
        store(scratch + at, (load(residual + at) - mean) * inverse_deviation * load(gain + at))
    write_input(target, task, scratch)


@compiled
def place_row(row: int, scratch: Pointer, projected: Output, columns: Columns, layer: Layer) -> None:
    """Store a row's queries, its keys and values, or both."""
    heads, size = layer.shape.kv_heads, layer.shape.size
    spare = scratch + projected.width
    for at in range(0, projected.width, LANES):
        store(scratch + at, read_output(projected, row, at))
    for head in range(heads):
        if columns.queries >= 0:
            put_query(layer, row, head, scratch + columns.queries + head * size)
        if columns.keys >= 0:
            key = scratch + columns.keys + head * size
            value = key + heads * size
            put_key_value(layer, row, head, key, value, spare)
