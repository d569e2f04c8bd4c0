"""The fused steps between the launches of a decoder. A task is one row."""

import math
from typing import NamedTuple

from npu_forward.kernels.compiler import Pointer, compiled
from npu_forward.kernels.projection import Input, Output, read_output, write_input
from npu_forward.kernels.vector.lanes import full, lane_sum, multiply_add, times_sigmoid
from npu_forward.kernels.vector.memory import load, store
from npu_forward.kernels.vector.types import LANES


class Norm(NamedTuple):
    weight: Pointer  # float32 (padded width,), zero in the padding
    width: int
    epsilon: float


@compiled
def rms_norm(values: Pointer, normed: Pointer, norm: Norm, padded_width: int) -> None:
    squares = full(0.0)
    for at in range(0, padded_width, LANES):
        squares = multiply_add(load(values + at), load(values + at), squares)
    inverse_rms = 1 / math.sqrt(lane_sum(squares) / norm.width + norm.epsilon)
    for at in range(0, padded_width, LANES):
        store(normed + at, load(values + at) * inverse_rms * load(norm.weight + at))


@compiled
def norm_row(row: int, scratch: Pointer, hidden: Pointer, norm: Norm, target: Input) -> None:
    width = target.rotation.width
    rms_norm(hidden + row * width, scratch, norm, width)
    write_input(target, row, scratch)


@compiled
def add_and_norm_row(
    row: int, scratch: Pointer, branch: Output, hidden: Pointer, origins: Pointer, norm: Norm, target: Input
) -> None:
    """Add a branch's result to row `origins[row]` of the residual stream, and norm that for the next launch."""
    residual = hidden + origins[row] * branch.width
    for at in range(0, branch.width, LANES):
        store(residual + at, load(residual + at) + read_output(branch, row, at))
    rms_norm(residual, scratch, norm, branch.width)
    write_input(target, row, scratch)


@compiled
def gate_row(row: int, scratch: Pointer, gate_up: Output, target: Input) -> None:
    """SiLU(gate) * up, where the launch's first half is the gate."""
    width = target.rotation.width
    for at in range(0, width, LANES):
        gate = read_output(gate_up, row, at)
        store(scratch + at, times_sigmoid(gate * read_output(gate_up, row, width + at), gate))
    write_input(target, row, scratch)
