"""The `cpu` backend, which defines the arithmetic, and `emulate`, which pays for padding as an NPU does."""

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.backends.contract import STANDARD_FAMILIES, KernelFamily
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import Weights
from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.steps import Program
from npu_forward.kernels.program.team import Team


class CpuBackend:
    name = "cpu"
    pays_for_padding = False
    has_contexts = False

    def __init__(self, team: Team, families: tuple[KernelFamily, ...] = STANDARD_FAMILIES) -> None:
        self.families = families
        self.team = team
        self._groups = RowGroups()
        self._buffers: dict[tuple[int, int], tuple[NDArray[np.int8], NDArray[np.int32]]] = {}
        self._programs: dict[Weights, Program] = {}

    def is_resident(self, weights: Weights) -> bool:
        return True

    def launch(
        self, family: KernelFamily, weights: Weights, activations: NDArray[np.int8], sums: NDArray[np.int32]
    ) -> bool:
        rows = len(activations)
        if rows > family.physical_rows:
            raise ValueError(f"{rows} rows do not fit a {family.physical_rows}-row launch")
        staged, results = self._buffers_for(weights)
        touched = weights in self._programs
        if not touched:
            self._programs[weights] = Program([Launch(weights, staged, results, self._groups)])
        staged[:rows] = activations
        self._groups.set_rows(family.physical_rows if self.pays_for_padding else rows)
        self.team.run(self._programs[weights])
        sums[:] = results[:rows]
        return touched

    def release(self, weights: Weights) -> None:
        self._programs.pop(weights, None)

    def close(self) -> None:
        self._programs.clear()
        self._buffers.clear()

    def _buffers_for(self, weights: Weights) -> tuple[NDArray[np.int8], NDArray[np.int32]]:
        shape = (weights.inputs, weights.outputs)
        if shape not in self._buffers:
            rows = max(family.physical_rows for family in self.families)
            self._buffers[shape] = zeros((rows, shape[0]), np.int8), zeros((rows, shape[1]), np.int32)
        return self._buffers[shape]


class EmulateBackend(CpuBackend):
    name = "emulate"
    pays_for_padding = True
