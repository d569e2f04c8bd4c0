"""The `cpu` backend, which defines the arithmetic, and `emulate`, which pays for padding as an NPU does."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.backends.contract import STANDARD_FAMILIES, Flight, KernelFamily, check_rows, first_columns
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import PANEL, Weights
from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.steps import Program
from npu_forward.kernels.program.team import Team


class _CpuFlight(NamedTuple):
    """There is no second processor here, so the work is done when it is waited for."""

    is_warm: bool
    team: Team
    program: Program
    results: NDArray[np.int32]
    sums: NDArray[np.int32]

    def wait(self) -> None:
        self.team.run(self.program)

    def collect(self) -> None:
        self.sums[:] = self.results


class CpuBackend:
    name = "cpu"
    pays_for_padding = False
    has_contexts = False

    def __init__(self, team: Team, families: tuple[KernelFamily, ...] = STANDARD_FAMILIES) -> None:
        self.families = families
        self.team = team
        self._groups = RowGroups()
        self._buffers: dict[tuple[int, int], tuple[NDArray[np.int8], NDArray[np.int32]]] = {}
        self._programs: dict[Weights, dict[int, Program]] = {}  # by the columns that they fill

    def is_resident(self, weights: Weights) -> bool:
        return True

    def cuts(self, weights: Weights) -> tuple[int, ...]:
        return tuple(range(PANEL, weights.outputs, PANEL))

    def start(
        self, family: KernelFamily, weights: Weights, activations: NDArray[np.int8], sums: NDArray[np.int32]
    ) -> Flight:
        rows, outputs = sums.shape
        check_rows(family, rows)
        staged, results = self._buffers_for(weights.inputs, outputs)
        programs = self._programs.setdefault(weights, {})
        is_warm = outputs in programs
        if not is_warm:
            programs[outputs] = Program([Launch(first_columns(weights, outputs), staged, results, self._groups)])
        staged[:rows] = activations
        self._groups.set_rows(family.physical_rows if self.pays_for_padding else rows)
        return _CpuFlight(is_warm, self.team, programs[outputs], results[:rows], sums)

    def release(self, weights: Weights) -> None:
        self._programs.pop(weights, None)

    def close(self) -> None:
        self._programs.clear()
        self._buffers.clear()

    def _buffers_for(self, inputs: int, outputs: int) -> tuple[NDArray[np.int8], NDArray[np.int32]]:
        if (inputs, outputs) not in self._buffers:
            rows = max(family.physical_rows for family in self.families)
            self._buffers[inputs, outputs] = zeros((rows, inputs), np.int8), zeros((rows, outputs), np.int32)
        return self._buffers[inputs, outputs]


class EmulateBackend(CpuBackend):
    name = "emulate"
    pays_for_padding = True
