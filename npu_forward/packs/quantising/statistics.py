"""What calibration saw at a projection's input, and how the quantiser should treat that input."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from npu_forward.packs.quantising.matrices import Matrix, gram

_PRIOR_ROWS = 8  # neutral statistics count as this many rows, which matters only for a rarely chosen expert
_LOUDEST_ROW = 16  # times the median row's energy
_SHRINKAGE = 2.0  # how far the covariance leans to its diagonal when there are as many rows as channels


class InputProfile(NamedTuple):
    centre: NDArray[np.float32]  # taken from the activations
    smoothing: NDArray[np.float32]  # then they are divided by this, and weights multiplied
    covariance: Matrix | None = None  # up to a factor

    @classmethod
    def neutral(cls, width: int, with_covariance: bool = False) -> Self:
        covariance = np.eye(width, dtype=np.float32) if with_covariance else None
        return cls(np.zeros(width, np.float32), np.ones(width, np.float32), covariance)


def _quieting(energies: NDArray[np.float32]) -> NDArray[np.float32]:
    """A weight for each row. Left as they are, the huge first tokens of sequences outweigh all the others."""
    limit = np.median(energies[energies > 0]) * _LOUDEST_ROW if energies.any() else np.float32(1)
    return np.asarray(limit / np.maximum(energies, limit), np.float32)


class InputStatistics:
    def __init__(self, width: int) -> None:
        self._width = width
        self._rows = [np.zeros((0, width), np.float32)]

    def add(self, rows: Matrix) -> None:
        self._rows.append(rows.copy())

    def profile(self, column_squares: Callable[[], NDArray[np.float64]], with_covariance: bool) -> InputProfile:
        """Neutral if no row came. `column_squares` gives those of the weights. Uses up the rows."""
        rows = np.concatenate(self._rows)
        del self._rows[1:]  # the first is the empty one
        if not rows.any():
            return InputProfile.neutral(self._width, with_covariance)
        weights = _quieting(np.einsum("ij,ij->i", rows, rows))
        centre = np.einsum("ij,i->j", rows, weights) / (weights.sum() + _PRIOR_ROWS)
        rows -= centre
        smoothing = _smoothing(np.einsum("ij,ij->j", rows, rows), len(rows), column_squares())
        return InputProfile(centre, smoothing, _covariance(rows, smoothing) if with_covariance else None)


def _smoothing(squares: NDArray[np.float32], rows: int, weight_squares: NDArray[np.float64]) -> NDArray[np.float32]:
    """sqrt(rms of each input channel / rms of its column of weights), around 1. Padding gets 1.

    First tokens count in full here: theirs are the huge channels that most need smoothing.
    """
    smoothing, inputs = np.ones(len(squares), np.float32), squares[: len(weight_squares)]
    if inputs.any() and weight_squares.any():
        inputs = inputs + np.median(inputs[inputs > 0]) * _PRIOR_ROWS / rows
        ratios = (inputs / (weight_squares + weight_squares.mean() * 1e-4)) ** 0.25
        smoothing[: len(ratios)] = ratios / np.median(ratios)
    return smoothing


def _covariance(rows: Matrix, smoothing: NDArray[np.float32]) -> Matrix:
    """Overwrites `rows`."""
    smoothed_energies = np.einsum("ij,ij,j->i", rows, rows, smoothing**-2)
    rows *= np.sqrt(_quieting(smoothed_energies))[:, None]
    moments = gram(rows)
    # A short text shows each channel's variance well and its correlations poorly, so the diagonal is strengthened.
    diagonal = np.einsum("ii->i", moments)
    lean = _SHRINKAGE * max(len(moments) / len(rows), 0.1)
    damping = 0.01 * np.mean(diagonal / smoothing**2) * smoothing**2  # keeps the matrix positive definite
    diagonal += lean * diagonal + damping
    return moments
