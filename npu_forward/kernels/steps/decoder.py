"""The fused steps between the launches of a decoder. A task is one row.

Model families differ only in the values of the arguments, not in their types, so they share one compiled copy.
"""

import math
from typing import NamedTuple

from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.steps.projection import Input, Output, read_output, write_input
from npu_forward.kernels.vector.lanes import full, lane_sum, maximum, minimum, multiply_add, times_sigmoid
from npu_forward.kernels.vector.memory import load, load_first, store
from npu_forward.kernels.vector.types import LANES


class Norm(NamedTuple):
    weight: Pointer  # float32 (padded width,), zero in the padding
    width: int  # 0 where a model has no such norm
    epsilon: float


class Join(NamedTuple):
    """How a branch's result enters the residual stream, and how that is normed for the next launch."""

    hidden: Pointer  # float32 (rows, padded width)
    origins: Pointer  # int64: for each row of the branch, its row in `hidden`
    branch_norm: Norm  # of the result, before it is added
    multiplier: float  # on the result
    norm: Norm  # of the sum


class Gate(NamedTuple):
    """g * sigmoid(linear * g + cubic * g ** 3) * (u + up_offset), where g and |u| are at most `limit`.

    That covers SiLU, GELU in its tanh form, and GPT-OSS's clamped SwiGLU.
    """

    linear: float
    cubic: float
    limit: float
    up_offset: float


@compiled
def rms_norm(values: Pointer, normed: Pointer, norm: Norm, padded_width: int) -> None:
    squares = full(0.0)
    for at in range(0, padded_width, LANES):
        squares = multiply_add(load(values + at), load(values + at), squares)
    inverse_rms = 1 / math.sqrt(lane_sum(squares) / norm.width + norm.epsilon)
    for at in range(0, padded_width, LANES):
        store(normed + at, load(values + at) * inverse_rms * load(norm.weight + at))


@compiled
def enter_row(row: int, scratch: Pointer, hidden: Pointer, multiplier: float, norm: Norm, target: Input) -> None:
    """Scale a row of embeddings, clear its padding, and norm it for the first launch."""
    width = target.rotation.width
    residual = hidden + row * width
    for at in range(0, width, LANES):
        store(residual + at, load_first(residual + at, norm.width - at) * multiplier)
    rms_norm(residual, scratch, norm, width)
    write_input(target, row, scratch)


@compiled
def join_branch(row: int, values: Pointer, join: Join, width: int) -> None:
    """Add `values` to the residual stream, and replace them by its norm."""
    if join.branch_norm.width:
        rms_norm(values, values, join.branch_norm, width)
    residual = join.hidden + join.origins[row] * width
    for at in range(0, width, LANES):
        store(residual + at, multiply_add(load(values + at), join.multiplier, load(residual + at)))
    rms_norm(residual, values, join.norm, width)


@compiled
def join_output(row: int, values: Pointer, branch: Output, join: Join) -> None:
    """Add a launch's result to the residual stream, and leave the normed sum in `values`."""
    for at in range(0, branch.width, LANES):
        store(values + at, read_output(branch, row, at))
    join_branch(row, values, join, branch.width)


@compiled
def add_and_norm_row(row: int, scratch: Pointer, branch: Output, join: Join, target: Input) -> None:
    join_output(row, scratch, branch, join)
    write_input(target, row, scratch)


@compiled
def apply_gate(row: int, values: Pointer, gate_up: Output, gate: Gate, matrix: int) -> None:
    """Write the gated row into `values`. The launch's columns are those of g, then those of u."""
    width = gate_up.width // 2
    for at in range(0, width, LANES):
        opening = minimum(read_output(gate_up, row, at, matrix), gate.limit)
        up = read_output(gate_up, row, width + at, matrix)
        up = maximum(minimum(up, gate.limit), -gate.limit) + gate.up_offset
        argument = (opening * gate.cubic * opening + gate.linear) * opening
        store(values + at, times_sigmoid(opening * up, argument))


@compiled
def gate_row(row: int, scratch: Pointer, gate_up: Output, gate: Gate, target: Input) -> None:
    apply_gate(row, scratch, gate_up, gate, 0)
    write_input(target, row, scratch)
