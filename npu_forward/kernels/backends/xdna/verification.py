"""No instruction stream is used before it has matched the CPU bit for bit on this device."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import LaunchError
from npu_forward.files import write_whole
from npu_forward.kernels.backends.xdna.manifest import BuiltFamily, Tile, digest
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import Weights, tiled
from npu_forward.kernels.program.team import Team

Multiply = Callable[[NDArray[np.int8], NDArray[np.int8]], NDArray[np.int32]]  # activations, (outputs, inputs)
_PASSED = "matches the CPU"


class Verifier:
    def __init__(self, team: Team, folder: Path, identity: str, remembers: bool = True) -> None:
        """Verdicts are kept in `folder`, for the device, driver and firmware that `identity` names."""
        self._team, self._folder, self._identity, self._remembers = team, folder, identity, remembers

    def require(self, family: BuiltFamily, tile: Tile, multiply: Multiply) -> None:
        """Raise unless the stream is right. A launch that fails raises too, but is no verdict."""
        hashes = family.xclbin.sha256, family.streams[str(tile)].sha256
        record = self._folder / digest(repr((self._identity, family.physical_rows, tile, hashes)).encode())
        verdict = ""
        with contextlib.suppress(OSError, ValueError):
            verdict = record.read_text() if self._remembers else ""
        if verdict != _PASSED and not verdict.startswith("differs"):
            verdict = self._compare(family.physical_rows, tile, multiply)
            with contextlib.suppress(OSError):  # then it is verified again next time
                write_whole(record, verdict.encode())
        if verdict != _PASSED:
            raise LaunchError(
                f"the {family.rows}-row NPU kernel for {tile} {verdict};"
                " test it again with `npu-kit doctor`, or run `npu-kit kernels` with another version of mlir-aie"
            )

    def _compare(self, rows: int, tile: Tile, multiply: Multiply) -> str:
        random = np.random.default_rng()
        activations = random.integers(-127, 128, (rows, tile.inputs), np.int8)
        matrix = random.integers(-127, 128, (tile.outputs, tile.inputs), np.int8)
        activations[-1], matrix[-1], matrix[-2] = 127, 127, -127  # the largest sums that there can be
        weights = Weights("verification", tiled(matrix)[None], matrix.sum(axis=1, dtype=np.int32)[None])
        expected, groups = np.empty((rows, tile.outputs), np.int32), RowGroups()
        groups.set_rows(rows)
        self._team.run_steps(Launch(weights, activations, expected, groups))
        wrong = np.argwhere(multiply(activations, matrix) != expected)
        if not len(wrong):
            return _PASSED
        row, output = wrong[0]
        return f"differs from the CPU in {len(wrong)} of {expected.size} sums, first at row {row}, output {output}"
