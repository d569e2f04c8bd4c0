"""Import's kernels for 4-bit weights: rounding in which later inputs make up for the errors of earlier ones."""

import numpy as np

from npu_forward.kernels.compiler import Pointer, compiled
from npu_forward.kernels.projection import Rotation, rotate
from npu_forward.kernels.vector.lanes import full_wide, multiply_add
from npu_forward.kernels.vector.memory import load_wide, store
from npu_forward.kernels.weights import PANEL

REACH = 256  # `nearest` has an entry for every half from -REACH / 2 up to REACH / 2
_TOGETHER = 4  # inputs that share one walk over the errors before them


@compiled
def rotate_row(row: int, scratch: Pointer, rows: Pointer, rotation: Rotation) -> None:
    values = rows + row * rotation.width
    for at in range(0, rotation.width, PANEL):
        store(scratch + at, load_wide(values + at, PANEL))
    rotate(scratch, values, rotation)


@compiled
def round_panel(
    panel: int,
    scratch: Pointer,
    weights: Pointer,
    feedback: Pointer,
    levels: Pointer,
    nearest: Pointer,
    codes: Pointer,
    width: int,
) -> None:
    """Input k of a channel gets the level nearest to weights[k] + sum over j < k of feedback[k, j] * error[j].

    `weights` and `codes` are (panels, width, PANEL). Weights come in the levels' unit, and become their errors.
    """
    errors, chosen = weights + panel * width * PANEL, codes + panel * width * PANEL
    for first in range(0, width, _TOGETHER):
        factors = feedback + first * width
        a = b = c = d = full_wide(0.0, PANEL)
        for earlier in range(first):
            error = load_wide(errors + earlier * PANEL, PANEL)
            a = multiply_add(error, factors[earlier], a)
            b = multiply_add(error, factors[width + earlier], b)
            c = multiply_add(error, factors[2 * width + earlier], c)
            d = multiply_add(error, factors[3 * width + earlier], d)
        store(scratch, a)
        store(scratch + PANEL, b)
        store(scratch + 2 * PANEL, c)
        store(scratch + 3 * PANEL, d)
        for at in range(first, first + _TOGETHER):
            target = load_wide(errors + at * PANEL, PANEL) + load_wide(scratch + (at - first) * PANEL, PANEL)
            for earlier in range(first, at):
                target = multiply_add(
                    load_wide(errors + earlier * PANEL, PANEL), feedback[at * width + earlier], target
                )
            store(scratch, multiply_add(target, 2.0, REACH))
            for lane in range(PANEL):
                code = nearest[min(max(np.int32(scratch[lane]), 0), 2 * REACH - 1)]
                chosen[at * PANEL + lane] = code
                errors[at * PANEL + lane] -= levels[code]
