"""Rounds rotated weights to a set of levels, with error feedback (GPTQ)."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.steps.projection import Rotation
from npu_forward.kernels.steps.rounding import REACH, rotate_row, round_panel, round_row
from npu_forward.packs.quantising.matrices import Matrix, transpose, unit_lower_factor
from npu_forward.weight_formats import BYTE_LIMIT, WeightFormat

_HEADROOM = 1.1  # feedback widens what is rounded, and cannot make up for much clipping


@cache
def _tables(weight_format: WeightFormat) -> tuple[NDArray[np.int8], NDArray[np.uint8]]:
    """The levels, and the code of the nearest one for each half within the kernels' reach."""
    levels = np.array(levels_in(weight_format), np.int8)
    middles = (np.arange(-REACH, REACH) + 0.5) / 2
    return levels, np.asarray(np.abs(middles[:, None] - levels).argmin(axis=1), np.uint8)


def levels_in(weight_format: WeightFormat) -> tuple[int, ...]:
    """While int8 weights are rounded, they too are codes."""
    return weight_format.levels or tuple(range(-BYTE_LIMIT, BYTE_LIMIT + 1))


def _scales(rows: Matrix, weight_format: WeightFormat, headroom: float) -> NDArray[np.float32]:
    """int8 has levels enough to clip nothing. Fewer levels are fitted to the Gaussian that rotation makes of a row."""
    if weight_format.deviation is None:
        peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
        return np.asarray(np.maximum(peaks, 1e-30) / BYTE_LIMIT, np.float32)
    deviations = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
    return np.asarray(np.maximum(deviations, 1e-30) * headroom / weight_format.deviation, np.float32)


def _rotate(team: Team, rows: Matrix, rotation: Rotation) -> Matrix:
    team.run_steps(Step(rotate_row, rows, rotation, times=len(rows)))
    return rows


def feedback_matrix(team: Team, covariance: Matrix, rotation: Rotation) -> Matrix:
    """How much of each rotated input's rounding error the later ones should take up. Overwrites `covariance`."""
    rows_rotated = _rotate(team, covariance, rotation)
    both_rotated = _rotate(team, transpose(rows_rotated), rotation)
    return unit_lower_factor(both_rotated)


def round_rows(
    team: Team, rows: Matrix, rotation: Rotation, feedback: Matrix | None, weight_format: WeightFormat
) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Indices into the levels for whole panels of rows, and each row's scale."""
    rotated = _rotate(team, rows.copy(), rotation)
    levels, nearest = _tables(weight_format)
    width = rows.shape[1]
    if feedback is None:
        scales = _scales(rotated, weight_format, headroom=1)
        codes = np.empty(rows.shape, np.uint8)
        team.run_steps(Step(round_row, rotated, scales, nearest, codes, width, times=len(rows)))
        return codes, scales
    scales = _scales(rotated, weight_format, _HEADROOM)
    stride = width | PANEL  # rows a power of two apart would share one cache set
    codes, errors = np.empty((len(rows), stride), np.uint8), np.empty_like(rotated)
    panels = len(rows) // PANEL
    team.run_steps(
        Step(round_panel, rotated, scales, feedback, levels, nearest, errors, codes, width, stride, times=panels)
    )
    return np.ascontiguousarray(codes[:, :width]), scales
