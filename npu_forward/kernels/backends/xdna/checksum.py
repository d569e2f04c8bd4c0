"""Checks every row of every launch, so that a device that goes wrong in mid-run cannot change a token.

With a random multiplier r[j] for each output, sum(r[j] * sums[j]) must equal sum(activations[k] * check[k]), where
check[k] = sum(r[j] * weights[j, k]) is computed once, at upload (Freivalds' test). Both sides wrap at 64 bits. A
single wrong sum is always caught; several cancel with a chance of 2**-30.
"""

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.backends.xdna.manifest import Tile
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.program.steps import Program, Step, count
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.vector.memory import pointer_to

_BAND = 512  # inputs per task


@compiled
def _weigh_band(task: int, _scratch: Pointer, multipliers: Pointer, job: Pointer) -> None:
    first, stride = task * _BAND, job[1]
    weights, check = pointer_to(np.int8, job[0]) + first, pointer_to(np.int64, job[4]) + first
    inputs = min(_BAND, job[2] - first)
    for output in range(job[3]):
        multiplier, channel = np.int64(multipliers[output]), weights + output * stride
        for index in range(inputs):
            check[index] += multiplier * np.int64(channel[index])


@compiled
def _collect_row(row: int, _scratch: Pointer, multipliers: Pointer, wrong: Pointer, job: Pointer) -> None:
    results, sums = pointer_to(np.int32, job[0]) + row * job[1], pointer_to(np.int32, job[2]) + row * job[3]
    activations, check = pointer_to(np.int8, job[4]) + row * job[5], pointer_to(np.int64, job[6])
    inputs, outputs, adds = job[7], job[8], job[9]
    difference = np.int64(0)
    for output in range(outputs):
        difference += np.int64(results[output]) * np.int64(multipliers[output])
    for index in range(inputs):
        difference -= np.int64(activations[index]) * check[index]
    if difference:
        wrong[0] = 1
    if adds:
        for output in range(outputs):
            sums[output] += results[output]
    else:
        for output in range(outputs):
            sums[output] = results[output]


class Checksums:
    """Arrays may be views with rows further apart, so the kernels take addresses and strides."""

    def __init__(self, team: Team, max_outputs: int) -> None:
        self._team = team
        multipliers = np.random.default_rng().integers(1, 1 << 31, max_outputs, np.int32)
        self._tasks, self._wrong = count(), count()
        self._weighing, self._collecting = np.zeros(5, np.int64), np.zeros(10, np.int64)
        self._weigh = Program([Step(_weigh_band, multipliers, self._weighing, over=self._tasks)])
        self._collect = Program([Step(_collect_row, multipliers, self._wrong, self._collecting, over=self._tasks)])

    def of(self, weights: NDArray[np.int8]) -> NDArray[np.int64]:
        """The check vector of an (outputs, inputs) matrix."""
        outputs, inputs = weights.shape
        check = np.zeros(inputs, np.int64)
        self._weighing[:] = weights.ctypes.data, weights.strides[0], inputs, outputs, check.ctypes.data
        self._tasks[0] = -(-inputs // _BAND)
        self._team.run(self._weigh)
        return check

    def collect(
        self,
        results: int,
        tile: Tile,
        activations: NDArray[np.int8],
        check: NDArray[np.int64],
        sums: NDArray[np.int32],
        adds: bool,
    ) -> bool:
        """Copy or add a tile's results, at that address, to `sums`. Returns whether they are right."""
        self._collecting[:] = (
            *(results, tile.outputs, sums.ctypes.data, sums.strides[0] // sums.itemsize),
            *(activations.ctypes.data, activations.strides[0], check.ctypes.data, len(check), sums.shape[1], adds),
        )
        self._tasks[0], self._wrong[0] = len(sums), 0
        self._team.run(self._collect)
        return not self._wrong[0]
