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
from npu_forward.kernels.weights import GROUP, MAX_INPUTS, PANEL, tiled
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


def quantise_projection(
    team: Team,
    name: str,
    blocks: Iterable[NDArray[np.float32]],
    shape: tuple[int, int],
    bias: NDArray[np.float32] | None = None,
    smoothing: NDArray[np.float32] | None = None,
) -> dict[str, NDArray[Any]]:
    """The tensors that `Pack.projection` reads.

    `blocks` are consecutive rows of an (outputs, inputs) matrix, whole panels in all but the last. `smoothing`
    has the padded width: activations are divided by it, and weights multiplied.
    """
    outputs, inputs = (round_up(size, PANEL) for size in shape)
    if inputs > MAX_INPUTS:
        raise ModelError(f"{name} has {inputs} inputs, and at most {MAX_INPUTS} are supported")
    signs, mix = random_signs(name, inputs), hartley_matrix(rotation_parts(inputs))
    smoothing = np.ones(inputs, np.float32) if smoothing is None else smoothing
    rotation = rotation_of(signs * smoothing, mix)
    panels = np.empty((outputs // PANEL, inputs // GROUP, PANEL, GROUP), np.int8)
    scales, column_sums = np.empty(outputs, np.float32), np.empty(outputs, np.int32)
    end = 0
    for block in blocks:
        codes, block_scales = quantise_rows(
            team, np.ascontiguousarray(padded(padded(block, PANEL), PANEL, 0)), rotation
        )
        first, end = end, end + len(codes)
        panels[first // PANEL : end // PANEL] = tiled(codes)
        scales[first:end], column_sums[first:end] = block_scales, codes.sum(axis=1, dtype=np.int32)
    if end != outputs:
        raise ValueError(f"{name} was given {end} rows, not {outputs}")
    return {
        f"{name}.panels": panels[None],
        f"{name}.column_sums": column_sums[None],
        f"{name}.scales": scales[None],
        f"{name}.bias": (np.zeros(outputs, np.float32) if bias is None else padded(bias, PANEL))[None],
        f"{name}.signs": signs,
        f"{name}.smoothing": smoothing,
        f"{name}.mix": mix,
    }
