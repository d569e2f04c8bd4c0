"""4-bit weights: a codebook for the Gaussian that rotation makes of every channel, and error feedback (GPTQ)."""

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.program import Step
from npu_forward.kernels.projection import Rotation
from npu_forward.kernels.rounding import REACH, rotate_row, round_panel
from npu_forward.kernels.team import Team
from npu_forward.kernels.weights import PANEL
from npu_forward.packs.matrices import transpose, unit_lower_factor

_LLOYD_MAX = np.array([0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326])  # in standard deviations
_UNITS_PER_DEVIATION = 127 / _LLOYD_MAX[-1]
LEVELS = np.rint(np.concatenate([-_LLOYD_MAX[::-1], _LLOYD_MAX]) * _UNITS_PER_DEVIATION).astype(np.int8)
_NEAREST = np.abs((np.arange(-REACH, REACH)[:, None] + 0.5) / 2 - LEVELS).argmin(axis=1).astype(np.int8)
_HEADROOM = 1.1  # feedback widens what is rounded, and cannot make up for much clipping


def _rotate(team: Team, rows: NDArray[np.float32], rotation: Rotation) -> NDArray[np.float32]:
    team.run_steps(Step(rotate_row, rows, rotation, times=len(rows)))
    return rows


def feedback_matrix(team: Team, covariance: NDArray[np.float32], rotation: Rotation) -> NDArray[np.float32]:
    """How much of each rotated input's rounding error the later ones should take up. Overwrites `covariance`."""
    return unit_lower_factor(_rotate(team, transpose(_rotate(team, covariance, rotation)), rotation))


def round_rows(
    team: Team, rows: NDArray[np.float32], rotation: Rotation, feedback: NDArray[np.float32]
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Codes from 0 to 15 for whole panels of rows, and each row's scale."""
    rotated = _rotate(team, rows.copy(), rotation)
    count, width = rotated.shape
    deviations = np.sqrt(np.einsum("ij,ij->i", rotated, rotated) / width)
    scales = (deviations * np.float32(_HEADROOM / _UNITS_PER_DEVIATION)).astype(np.float32)
    rotated /= np.maximum(scales, 1e-30)[:, None]
    panels = np.ascontiguousarray(rotated.reshape(-1, PANEL, width).transpose(0, 2, 1))
    codes = np.empty(panels.shape, np.int8)
    team.run_steps(Step(round_panel, panels, feedback, LEVELS, _NEAREST, codes, width, times=len(panels)))
    return np.ascontiguousarray(codes.transpose(0, 2, 1)).reshape(count, width), scales
