"""Turns a float matrix into a projection's tensors, with the kernel that also quantises activations."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.buffers import padded, round_up
from npu_forward.kernels.program import Step
from npu_forward.kernels.projection import Input, Rotation, quantise_row
from npu_forward.kernels.team import Team
from npu_forward.kernels.weights import GROUP, MAX_INPUTS, PANEL, tiled, tiled_codes
from npu_forward.packs import int4
from npu_forward.packs.pack import rotation_of, rotation_parts


def random_signs(name: str, width: int) -> NDArray[np.float32]:
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(name.encode()).digest(width // 8), np.uint8))
    return np.where(bits, -1, 1).astype(np.float32)


def hartley_matrix(size: int) -> NDArray[np.float32]:
    """Orthogonal at any size, with no entry above sqrt(2 / size), so it spreads every outlier."""
    angles = 2 * np.pi / size * np.outer(np.arange(size), np.arange(size))
    return np.asarray((np.cos(angles) + np.sin(angles)) / np.sqrt(size), np.float32)


def quantise_rows(
    team: Team, rows: NDArray[np.float32], rotation: Rotation
) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    codes, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32)
    team.run_steps(Step(quantise_row, rows, Input(rotation, codes, scales, rows, False), times=len(rows)))
    return codes, scales


class Quantiser:
    """Builds the tensors that `Pack.projection` reads: call `prepare`, then `fill` each matrix with that input."""

    def __init__(
        self, team: Team, name: str, shape: tuple[int, int], matrices: int = 1, four_bits: bool = False
    ) -> None:
        self._team, self._name, self._four_bits = team, name, four_bits
        outputs, self.inputs = (round_up(size, PANEL) for size in shape)
        if self.inputs > MAX_INPUTS:
            raise ModelError(f"{name} has {self.inputs} inputs, and at most {MAX_INPUTS} are supported")
        self._signs, self._mix = random_signs(name, self.inputs), hartley_matrix(rotation_parts(self.inputs))
        stripes = self.inputs // GROUP // (2 if four_bits else 1)
        self._panels = np.empty((matrices, outputs // PANEL, stripes, PANEL, GROUP), np.int8)
        self._scales, self._bias = np.zeros((2, matrices, outputs), np.float32)
        self._column_sums = np.empty((matrices, outputs), np.int32)

    def prepare(self, smoothing: NDArray[np.float32], covariance: NDArray[np.float32] | None = None) -> None:
        """Activations are divided by `smoothing`, and weights multiplied. Four bits need the inputs' covariance."""
        self._rotation = rotation_of(self._signs * smoothing, self._mix)
        if covariance is not None:
            self._feedback = int4.feedback_matrix(
                self._team, covariance, rotation_of(self._signs / smoothing, self._mix)
            )

    def fill(self, matrix: int, blocks: Iterable[NDArray[np.float32]], bias: NDArray[np.float32] | None) -> None:
        """`blocks` are consecutive rows of an (outputs, inputs) matrix, whole panels in all but the last."""
        end = 0
        for block in blocks:
            rows = np.ascontiguousarray(padded(padded(block, PANEL), PANEL, 0))
            if self._four_bits:
                codes, scales = int4.round_rows(self._team, rows, self._rotation, self._feedback)
                panels, weights = tiled_codes(codes), int4.LEVELS[codes]
            else:
                weights, scales = quantise_rows(self._team, rows, self._rotation)
                panels = tiled(weights)
            first, end = end, end + len(rows)
            self._panels[matrix, first // PANEL : end // PANEL] = panels
            self._scales[matrix, first:end] = scales
            self._column_sums[matrix, first:end] = weights.sum(axis=1, dtype=np.int32)
        if end != self._scales.shape[1]:
            raise ValueError(f"{self._name} was given {end} rows, not {self._scales.shape[1]}")
        if bias is not None:
            self._bias[matrix, : len(bias)] = bias

    def tensors(self, smoothing: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        """`smoothing` is what `prepare` was given: one vector, or a row for each matrix."""
        parts: dict[str, NDArray[Any]] = {
            "panels": self._panels,
            "column_sums": self._column_sums,
            "scales": self._scales,
            "bias": self._bias,
            "signs": self._signs,
            "smoothing": smoothing,
            "mix": self._mix,
        }
        if self._four_bits:
            parts["levels"] = int4.LEVELS
        return {f"{self._name}.{part}": tensor for part, tensor in parts.items()}


def quantise_projection(
    team: Team,
    name: str,
    blocks: Iterable[NDArray[np.float32]],
    shape: tuple[int, int],
    bias: NDArray[np.float32] | None = None,
    smoothing: NDArray[np.float32] | None = None,
) -> dict[str, NDArray[Any]]:
    """The tensors of one int8 (outputs, inputs) matrix. `smoothing` has the padded width."""
    quantiser = Quantiser(team, name, shape)
    smoothing = np.ones(quantiser.inputs, np.float32) if smoothing is None else smoothing
    quantiser.prepare(smoothing)
    quantiser.fill(0, blocks, bias)
    return quantiser.tensors(smoothing)
