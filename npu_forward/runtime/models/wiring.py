"""Gives a projection the buffers that connect it to the host steps on either side."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.steps import count
from npu_forward.kernels.steps.projection import Input, Output
from npu_forward.packs.format.pack import Projection


class RowSet:
    """How many rows a part of the pass has: as a task count for host steps, and as a group for launches."""

    def __init__(self) -> None:
        self.count = count()
        self.groups = RowGroups()

    def set(self, rows: int) -> None:
        self.count[0] = rows
        self.groups.set_rows(rows)


class Wired(NamedTuple):
    input: Input
    launch: Launch
    output: Output


class Wiring:
    """Projections of one role share their buffers, since one layer is done before the next begins."""

    def __init__(self, max_rows: int, shows_floats: bool = False) -> None:
        self._max_rows, self._shows_floats = max_rows, shows_floats
        self._buffers: dict[tuple[str, int, DTypeLike], NDArray[Any]] = {}
        self.shown: dict[str, NDArray[np.float32]] = {}  # each projection's float input, if asked for

    def buffer(self, role: str, width: int, dtype: DTypeLike) -> NDArray[Any]:
        if (role, width, dtype) not in self._buffers:
            self._buffers[role, width, dtype] = zeros((self._max_rows, width), dtype)
        return self._buffers[role, width, dtype]

    def wire(self, projection: Projection, groups: RowGroups) -> Wired:
        weights = projection.weights
        codes = self.buffer(weights.role, weights.inputs, np.int8)
        row_scales = self.buffer(weights.role, 1, np.float32)
        sums = self.buffer(weights.role, weights.outputs, np.int32)
        floats = row_scales  # any array of floats will do where none are written
        if self._shows_floats:
            floats = self.shown[weights.name] = zeros((self._max_rows, weights.inputs), np.float32)
        return Wired(
            Input(projection.rotation, codes, row_scales, floats, self._shows_floats, weights.format.activation_limit),
            Launch(weights, codes, sums, groups),
            Output(sums, row_scales, projection.scales, projection.bias, weights.outputs),
        )
