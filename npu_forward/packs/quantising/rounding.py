"""Rounds rotated weights to a set of levels, with error feedback (GPTQ)."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.steps.projection import Rotation
from npu_forward.kernels.steps.rounding import REACH, rotate_row, round_panel
from npu_forward.packs.quantising.matrices import Matrix, transpose, unit_lower_factor

_LLOYD_MAX = np.array([0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326])  # in standard deviations
_HEADROOM = 1.1  # feedback widens what is rounded, and cannot make up for much clipping


class Codebook:
    """The int8 weights that a channel may use. This one has them all, and clips nothing."""

    levels: NDArray[np.int8] = np.arange(-127, 128, dtype=np.int8)

    def peaks(self, rows: Matrix) -> Matrix:
        """The weight that each row's highest level stands for."""
        return np.asarray(np.maximum(rows.max(axis=1), -rows.min(axis=1)))

    @cached_property
    def nearest(self) -> NDArray[np.uint8]:
        middles = (np.arange(-REACH, REACH) + 0.5) / 2
        return np.asarray(np.abs(middles[:, None] - self.levels).argmin(axis=1), np.uint8)


class _Gaussian(Codebook):
    """The best 16 levels for a Gaussian, which is what rotation makes of every channel."""

    levels = np.rint(np.concatenate([-_LLOYD_MAX[::-1], _LLOYD_MAX]) * 127 / _LLOYD_MAX[-1]).astype(np.int8)

    def peaks(self, rows: Matrix) -> Matrix:
        deviations = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
        return np.asarray(deviations * _LLOYD_MAX[-1] * _HEADROOM, np.float32)


INT8, INT4 = Codebook(), _Gaussian()


def _rotate(team: Team, rows: Matrix, rotation: Rotation) -> Matrix:
    team.run_steps(Step(rotate_row, rows, rotation, times=len(rows)))
    return rows


def feedback_matrix(team: Team, covariance: Matrix, rotation: Rotation) -> Matrix:
    """How much of each rotated input's rounding error the later ones should take up. Overwrites `covariance`."""
    return unit_lower_factor(_rotate(team, transpose(_rotate(team, covariance, rotation)), rotation))


def round_rows(
    team: Team, rows: Matrix, rotation: Rotation, feedback: Matrix, codebook: Codebook
) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Indices into the levels for whole panels of rows, and each row's scale."""
    rotated = _rotate(team, rows.copy(), rotation)
    scales = np.asarray(np.maximum(codebook.peaks(rotated), 1e-30) / 127, np.float32)
    width = rows.shape[1]
    codes = np.empty((len(rows), width | PANEL), np.uint8)  # rows a power of two apart would share one cache set
    arguments = rotated, scales, feedback, codebook.levels, codebook.nearest, np.empty_like(rotated), codes
    team.run_steps(Step(round_panel, *arguments, width, codes.shape[1], times=len(rows) // PANEL))
    return np.ascontiguousarray(codes[:, :width]), scales
