"""From the alignment heads' cross-attention logits to the time of each token."""

import math
from typing import NamedTuple

import numpy as np

from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import (
    exp2,
    full,
    keep_between,
    lane_max,
    lane_sum,
    maximum,
    minimum,
    multiply_add,
)
from npu_forward.kernels.vector.memory import load, store
from npu_forward.kernels.vector.types import LANES, Vector

_REACH = 3  # columns on either side that the median takes in
_NO_LOGIT = -1e30
_MAGNIFIER = 2.0**50  # on probabilities, so that the squares of tiny ones do not underflow
_DIAGONAL, _UP, _LEFT = range(3)


class Scores(NamedTuple):
    """The part of a `LogitTap` that holds a pass's tokens and a window's content. Steps work on it in place."""

    values: Pointer  # float32 (rows, heads, stride)
    heads: int
    stride: int  # a multiple of LANES
    rows: int
    columns: int


@compiled
def softmax_line(line: int, _scratch: Pointer, scores: Scores) -> None:
    """Turn the base-2 logits of one row and head into probabilities over time."""
    values = scores.values + line * scores.stride
    peaks, total = full(_NO_LOGIT), full(0.0)
    for at in range(0, scores.columns, LANES):
        peaks = maximum(peaks, keep_between(load(values + at), 0, scores.columns - at, _NO_LOGIT))
    peak = lane_max(peaks)
    for at in range(0, scores.columns, LANES):
        powers = keep_between(exp2(load(values + at) - peak), 0, scores.columns - at, 0.0)
        store(values + at, powers)
        total += powers
    inverse = 1 / lane_sum(total)
    for at in range(0, scores.columns, LANES):
        store(values + at, load(values + at) * inverse)


@compiled
def standardise_head(head: int, scratch: Pointer, scores: Scores) -> None:
    """Give each column of a head a mean of 0 and a population deviation of 1. A constant column becomes 0."""
    first, step = scores.values + head * scores.stride, scores.heads * scores.stride
    means, spreads = scratch, scratch + scores.stride
    for at in range(0, scores.columns, LANES):
        store(means + at, full(0.0))
        store(spreads + at, full(0.0))
    # Welford's running mean, which is exact on a constant column.
    for row in range(scores.rows):
        share = 1 / (row + 1)
        for at in range(0, scores.columns, LANES):
            value = load(first + row * step + at) * _MAGNIFIER
            change = value - load(means + at)
            mean = multiply_add(change, share, load(means + at))
            store(means + at, mean)
            store(spreads + at, multiply_add(change, value - mean, load(spreads + at)))
    for column in range(scores.columns):  # from sums of squares to inverse deviations
        spreads[column] = math.sqrt(scores.rows / spreads[column]) if spreads[column] > 0 else 0
    for row in range(scores.rows):
        for at in range(0, scores.columns, LANES):
            values = first + row * step + at
            store(values, (load(values) * _MAGNIFIER - load(means + at)) * load(spreads + at))


@compiled
def _ordered(left: Vector, right: Vector) -> tuple[Vector, Vector]:
    return minimum(left, right), maximum(left, right)


@compiled
def _median_of_seven(values: Pointer) -> Vector:
    """In lane i, the median of `values[i : i + 7]`. It is a sorting network, cut down to what its middle needs."""
    a, f = _ordered(load(values), load(values + 5))
    a, d = _ordered(a, load(values + 3))
    b, g = _ordered(load(values + 1), load(values + 6))
    c, e = _ordered(load(values + 2), load(values + 4))
    b = maximum(a, b)
    d, f = _ordered(d, f)
    c, g = _ordered(c, g)
    d = minimum(maximum(c, d), g)
    b, e = _ordered(b, minimum(e, f))
    return minimum(maximum(b, d), e)


@compiled
def smooth_row(row: int, scratch: Pointer, scores: Scores, matrix: Pointer) -> None:
    """Write one row of `matrix` (rows, stride): the mean over the heads of their running medians along time."""
    means = matrix + row * scores.stride
    line = scratch + LANES  # leaves room before it for the reflected columns
    last = scores.columns - 1
    can_reflect = last >= _REACH  # a shorter line is not smoothed
    for at in range(0, scores.columns, LANES):
        store(means + at, full(0.0))
    for head in range(scores.heads):
        values = scores.values + (row * scores.heads + head) * scores.stride
        for at in range(0, scores.columns, LANES):
            store(line + at, load(values + at))
        for distance in range(1, _REACH + 1):
            line[-distance], line[last + distance] = line[distance], line[last - distance]
        for at in range(0, scores.columns, LANES):
            smoothed = _median_of_seven(line + (at - _REACH)) if can_reflect else load(line + at)
            store(means + at, multiply_add(smoothed, 1 / scores.heads, load(means + at)))


@compiled
def warp_time(
    _task: int, scratch: Pointer, matrix: Pointer, stride: int, rows: int, columns: int, moves: Pointer, firsts: Pointer
) -> None:
    """Find the corner-to-corner path with the largest sum, and write the first column that it visits in each row.

    `moves` is int8 (rows, columns). Ties go to the left, even where that is the dearer step, as in Whisper.
    """
    costs, never = scratch, np.float32(np.inf)
    for column in range(columns):
        costs[column] = never
    for row in range(rows):
        diagonal = np.float32(0) if row == 0 else never  # the path starts in the first corner
        left = never
        for column in range(columns):
            up = costs[column]
            move, cost = _LEFT, left
            if diagonal < up and diagonal < left:
                move, cost = _DIAGONAL, diagonal
            elif up < diagonal and up < left:
                move, cost = _UP, up
            moves[row * columns + column] = move
            left = costs[column] = cost - matrix[row * stride + column]
            diagonal = up
        firsts[row] = 0

    # Walk back from the last corner.
    row, column = rows - 1, columns - 1
    while row > 0 and column > 0:
        firsts[row] = column
        move = moves[row * columns + column]
        if move != _LEFT:
            row -= 1
        if move != _UP:
            column -= 1
    firsts[row] = 0
