"""Import's kernels: rounding in which later inputs make up for the errors of earlier ones."""

import numpy as np

from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.steps.projection import Rotation, rotate
from npu_forward.kernels.vector.lanes import full_wide, maximum, minimum, multiply_add
from npu_forward.kernels.vector.memory import load_wide, store, store_rows
from npu_forward.kernels.vector.types import Vector

REACH = 256  # `nearest` has an entry for every half from -REACH / 2 up to REACH / 2
_TOGETHER = 4  # inputs that share one walk over the errors before them


@compiled
def rotate_row(row: int, scratch: Pointer, rows: Pointer, rotation: Rotation) -> None:
    values = rows + row * rotation.width
    for at in range(0, rotation.width, PANEL):
        store(scratch + at, load_wide(values + at, PANEL))
    rotate(scratch, values, rotation)


@compiled
def _places_in_nearest(targets: Vector) -> Vector:
    """As floats, whose whole parts count."""
    return minimum(maximum(multiply_add(targets, 2.0, REACH), 0.0), 2 * REACH - 1)


@compiled
def round_row(
    row: int, scratch: Pointer, weights: Pointer, scales: Pointer, nearest: Pointer, codes: Pointer, width: int
) -> None:
    """Every weight gets its nearest level, with no feedback. `weights` and `codes` are (channels, width)."""
    for first in range(row * width, (row + 1) * width, PANEL):
        store(scratch, _places_in_nearest(load_wide(weights + first, PANEL) / scales[row]))
        for lane in range(PANEL):
            codes[first + lane] = nearest[np.int32(scratch[lane])]


@compiled
def _earlier_errors(errors: Pointer, count: int, factors: Pointer, width: int, sums: Pointer) -> None:
    """For `_TOGETHER` rows of factors, the sum of the first `count` errors times their factors."""
    a = b = c = d = full_wide(0.0, PANEL)
    for earlier in range(count):
        error = load_wide(errors + earlier * PANEL, PANEL)
        a = multiply_add(error, factors[earlier], a)
        b = multiply_add(error, factors[width + earlier], b)
        c = multiply_add(error, factors[2 * width + earlier], c)
        d = multiply_add(error, factors[3 * width + earlier], d)
    store_rows(sums, PANEL, (a, b, c, d))


@compiled
def round_panel(
    panel: int,
    scratch: Pointer,
    weights: Pointer,
    scales: Pointer,
    feedback: Pointer,
    levels: Pointer,
    nearest: Pointer,
    all_errors: Pointer,
    codes: Pointer,
    width: int,
    code_stride: int,
) -> None:
    """A channel's input k gets the level nearest to weights[k] / scale + sum over j < k of feedback[k, j] * error[j].

    `weights` and `codes` are (channels, width). Errors are (panels, width, PANEL), so that lanes are channels.
    An input's place among the errors first holds its weights, and then what their levels fall short of them.
    """
    start = panel * PANEL * width
    errors, scale = all_errors + start, load_wide(scales + panel * PANEL, PANEL)
    for first in range(0, width, _TOGETHER):
        _earlier_errors(errors, first, feedback + first * width, width, scratch)
        for lane in range(PANEL):
            for at in range(first, first + _TOGETHER):
                errors[at * PANEL + lane] = weights[start + lane * width + at]
        for at in range(first, first + _TOGETHER):
            weight = load_wide(errors + at * PANEL, PANEL) / scale
            store(errors + at * PANEL, weight)
            target = weight + load_wide(scratch + (at - first) * PANEL, PANEL)
            for earlier in range(first, at):
                error = load_wide(errors + earlier * PANEL, PANEL)
                target = multiply_add(error, feedback[at * width + earlier], target)
            store(scratch, _places_in_nearest(target))
            for lane in range(PANEL):
                code = nearest[np.int32(scratch[lane])]
                codes[(panel * PANEL + lane) * code_stride + at] = code
                errors[at * PANEL + lane] -= levels[code]
