"""What calibration saw at a projection's input, and the smoothing that follows from it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from npu_forward.packs.matrices import gram

_PRIOR_ROWS = 8  # neutral statistics count as this many rows, which matters only for a rarely chosen expert
_LOUDEST_ROW = 16  # times the median row's energy
_SHRINKAGE = 0.1


class InputStatistics:
    """Without any rows they are neutral: channels are equally large, and unrelated."""

    def __init__(self, width: int, keeps_rows: bool) -> None:
        self.width, self._keeps_rows = width, keeps_rows
        self._count, self._squares = 0, np.zeros(width)
        self._rows: list[NDArray[np.float32]] = []

    def add(self, rows: NDArray[np.float32]) -> None:
        self._count += len(rows)
        self._squares += np.einsum("ij,ij->j", rows, rows)
        if self._keeps_rows:
            self._rows.append(rows.copy())

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self._squares).all())

    def smoothing(self, column_squares: Callable[[], NDArray[np.float64]]) -> NDArray[np.float32]:
        """sqrt(rms of each input channel / rms of its column of weights), around 1. Padding gets 1.

        The first token of a sequence must be among the rows: it has the huge channels that most need smoothing.
        """
        smoothing = np.ones(self.width, np.float32)
        if self._squares.any() and (weight_squares := column_squares()).any():
            inputs = self._squares[: len(weight_squares)]
            inputs = inputs + np.median(inputs[inputs > 0]) * _PRIOR_ROWS / self._count
            ratios = (inputs / (weight_squares + weight_squares.mean() * 1e-4)) ** 0.25
            smoothing[: len(ratios)] = ratios / np.median(ratios)
        return smoothing

    def covariance(self, smoothing: NDArray[np.float32]) -> NDArray[np.float32]:
        """The inputs' second moments, up to a factor, as rounding should weigh them. Uses up the kept rows."""
        rows, self._rows = np.concatenate([np.zeros((0, self.width), np.float32), *self._rows]), []
        energies = np.einsum("ij,ij,j->i", rows, rows, smoothing**-2)
        if not energies.any():
            return np.diag(smoothing**2)
        # Left as they are, a few first tokens outweigh all the others.
        typical = np.median(energies[energies > 0])
        rows /= np.sqrt(np.maximum(energies / _LOUDEST_ROW, typical))[:, None]
        moments = gram(rows)
        # A short text shows each channel's size well, and its ties to the others poorly: lean to the diagonal.
        diagonal = np.einsum("ii->i", moments)
        lean = _SHRINKAGE * max(self.width / len(rows), 0.1)
        diagonal += lean * diagonal + 0.01 * np.mean(diagonal / smoothing**2) * smoothing**2
        return moments
