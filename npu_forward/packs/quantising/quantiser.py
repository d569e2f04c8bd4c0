"""Turns a float matrix into a projection's tensors, with the kernel that also quantises activations."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.launch.weights import GROUP, PANEL, levels_of, stripe_count, tiled, tiled_codes
from npu_forward.kernels.program.buffers import padded, round_up
from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.steps.projection import Input, Rotation, quantise_row
from npu_forward.packs.format.pack import rotation_of, rotation_parts
from npu_forward.packs.quantising import rounding
from npu_forward.packs.quantising.statistics import InputProfile
from npu_forward.weight_formats import INT8, MAX_INPUTS, WeightFormat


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
    """Builds the tensors that `Pack.projection` reads: `prepare` for an input, then `fill` its matrices."""

    def __init__(
        self, team: Team, name: str, shape: tuple[int, int], matrices: int = 1, weight_format: WeightFormat = INT8
    ) -> None:
        self._team, self._name, self._format = team, name, weight_format
        outputs, self.inputs = (round_up(size, PANEL) for size in shape)
        if self.inputs > MAX_INPUTS:
            raise ModelError(f"{name} has {self.inputs} inputs, and at most {MAX_INPUTS} are supported")
        self._signs, self._mix = random_signs(name, self.inputs), hartley_matrix(rotation_parts(self.inputs))
        stripes = stripe_count(self.inputs, weight_format.bits)
        self._panels = np.empty((matrices, outputs // PANEL, stripes, PANEL, GROUP), np.int8)
        self._scales, self._bias = np.zeros((2, matrices, outputs), np.float32)
        self._column_sums = np.empty((matrices, outputs), np.int32)
        self._centres: list[NDArray[np.float32]] = []
        self._smoothings: list[NDArray[np.float32]] = []
        self._feedback: NDArray[np.float32] | None = None

    def prepare(self, profile: InputProfile) -> None:
        """Rounding uses error feedback if the profile has a covariance."""
        centre, smoothing, covariance = profile
        self._centres.append(centre)
        self._smoothings.append(smoothing)
        self._rotation = rotation_of(self._signs * smoothing, self._mix)
        of_inputs = rotation_of(self._signs / smoothing, self._mix)
        self._feedback = None if covariance is None else rounding.feedback_matrix(self._team, covariance, of_inputs)

    def fill(self, matrix: int, blocks: Iterable[NDArray[np.float32]], bias: NDArray[np.float32] | None) -> None:
        """`blocks` are consecutive rows of an (outputs, inputs) matrix, whole panels in all but the last."""
        end, centre = 0, self._centres[-1]
        for block in blocks:
            rows = np.ascontiguousarray(padded(padded(block, PANEL), PANEL, 0))
            first, end = end, end + len(rows)
            weights, panels, self._scales[matrix, first:end] = self._round(rows)
            self._panels[matrix, first // PANEL : end // PANEL] = panels
            self._column_sums[matrix, first:end] = weights.sum(axis=1, dtype=np.int32)
            if centre.any():  # what is taken out of the input comes back through the exact weights
                self._bias[matrix, first:end] = np.einsum("ij,j->i", rows, centre)
        if end != self._scales.shape[1]:
            raise ValueError(f"{self._name} was given {end} rows, not {self._scales.shape[1]}")
        if bias is not None:
            self._bias[matrix, : len(bias)] += bias

    def tensors(self, own_inputs: bool = False) -> dict[str, NDArray[Any]]:
        parts: dict[str, NDArray[Any]] = {
            "panels": self._panels,
            "column_sums": self._column_sums,
            "scales": self._scales,
            "bias": self._bias,
            "centre": np.stack(self._centres) if own_inputs else self._centres[0],
            "smoothing": np.stack(self._smoothings) if own_inputs else self._smoothings[0],
            "signs": self._signs,
            "mix": self._mix,
        }
        if not parts["centre"].any():
            del parts["centre"]
        if self._format.levels is not None:
            parts["levels"] = np.array(self._format.levels, np.int8)
            parts["activation_limit"] = np.array([self._format.activation_limit], np.int8)
        return {f"{self._name}.{part}": tensor for part, tensor in parts.items()}

    def _round(self, rows: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.int8], NDArray[np.float32]]:
        """The int8 weights, their panels and the rows' scales."""
        is_int8 = self._format.levels is None
        if is_int8 and self._feedback is None:
            weights, scales = quantise_rows(self._team, rows, self._rotation)
            return weights, tiled(weights), scales
        codes, scales = rounding.round_rows(self._team, rows, self._rotation, self._feedback, self._format)
        weights = levels_of(codes, rounding.levels_in(self._format))
        panels = tiled(weights) if is_int8 else tiled_codes(codes, self._format.bits)
        return weights, panels, scales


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
    neutral = InputProfile.neutral(quantiser.inputs)
    quantiser.prepare(neutral if smoothing is None else neutral._replace(smoothing=smoothing))
    quantiser.fill(0, blocks, bias)
    return quantiser.tensors()
