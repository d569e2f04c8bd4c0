"""Checks every row of every launch, so that a device that goes wrong in mid-run cannot change a token.

With a random multiplier r[j] for each output, sum(r[j] * sums[j]) must equal sum(activations[k] * check[k]), where
check[k] = sum(r[j] * weights[j, k]) is computed once, at upload (Freivalds' test). Both sides wrap at 64 bits. A
single wrong sum is always caught; several cancel with a chance of 2**-30.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.program.buffers import ceil_div
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.program.steps import Program, Step, count
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.vector.memory import pointer_to

_BAND = 512  # inputs per task
# The cells of a job. The arrays differ from call to call and may be views, so each is an address and a row stride.
_BYTES, _BYTES_STRIDE = 0, 1  # the int8 operand: weights to weigh, or the activations of a launch to check
_RESULTS, _RESULTS_STRIDE, _SUMS, _SUMS_STRIDE = 2, 3, 4, 5
_CHECK, _INPUTS, _FIRST_OUTPUT, _END_OUTPUT, _ADDS, _IS_WRONG = 6, 7, 8, 9, 10, 11
_CELLS = 12


@compiled
def _weigh_band(task: int, _scratch: Pointer, multipliers: Pointer, job: Pointer) -> None:
    first = task * _BAND
    weights, stride = pointer_to(np.int8, job[_BYTES]) + first, job[_BYTES_STRIDE]
    check = pointer_to(np.int64, job[_CHECK]) + first
    inputs = min(_BAND, job[_INPUTS] - first)
    for output in range(job[_FIRST_OUTPUT], job[_END_OUTPUT]):
        multiplier, channel = np.int64(multipliers[output]), weights + output * stride
        for index in range(inputs):
            check[index] += multiplier * np.int64(channel[index])


@compiled
def _collect_row(row: int, _scratch: Pointer, multipliers: Pointer, job: Pointer) -> None:
    results = pointer_to(np.int32, job[_RESULTS]) + row * job[_RESULTS_STRIDE]
    sums = pointer_to(np.int32, job[_SUMS]) + row * job[_SUMS_STRIDE]
    activations = pointer_to(np.int8, job[_BYTES]) + row * job[_BYTES_STRIDE]
    check = pointer_to(np.int64, job[_CHECK])
    inputs, outputs = job[_INPUTS], job[_END_OUTPUT]
    difference = np.int64(0)
    for output in range(outputs):
        difference += np.int64(results[output]) * np.int64(multipliers[output])
    for index in range(inputs):
        difference -= np.int64(activations[index]) * check[index]
    if difference:
        job[_IS_WRONG] = 1
    if job[_ADDS]:
        for output in range(outputs):
            sums[output] += results[output]
    else:
        for output in range(outputs):
            sums[output] = results[output]


class Checksums:
    def __init__(self, team: Team, max_outputs: int) -> None:
        self._team = team
        multipliers = np.random.default_rng().integers(1, 1 << 31, max_outputs, np.int32)
        self._tasks, self._job = count(), np.zeros(_CELLS, np.int64)
        self._weigh = Program([Step(_weigh_band, multipliers, self._job, over=self._tasks)])
        self._collect = Program([Step(_collect_row, multipliers, self._job, over=self._tasks)])

    def of(self, weights: NDArray[np.int8], ends: Iterable[int]) -> dict[int, NDArray[np.int64]]:
        """For an (outputs, inputs) matrix, the check vector of its outputs before each of `ends`."""
        job, inputs = self._job, weights.shape[1]
        running, checks = np.zeros(inputs, np.int64), {}
        job[_BYTES], job[_BYTES_STRIDE] = weights.ctypes.data, weights.strides[0]
        job[_CHECK], job[_INPUTS], job[_FIRST_OUTPUT] = running.ctypes.data, inputs, 0
        self._tasks[0] = ceil_div(inputs, _BAND)
        for end in sorted(ends):
            job[_END_OUTPUT] = end
            self._team.run(self._weigh)
            checks[end], job[_FIRST_OUTPUT] = running.copy(), end
        return checks

    def collect(
        self,
        results: int,
        results_stride: int,
        activations: NDArray[np.int8],
        check: NDArray[np.int64],
        sums: NDArray[np.int32],
        adds: bool,
    ) -> bool:
        """Copy or add the int32 rows at the address `results` to `sums`. Returns whether they are right."""
        job = self._job
        job[_BYTES], job[_BYTES_STRIDE] = activations.ctypes.data, activations.strides[0]
        job[_RESULTS], job[_RESULTS_STRIDE] = results, results_stride
        job[_SUMS], job[_SUMS_STRIDE] = sums.ctypes.data, sums.strides[0] // sums.itemsize
        job[_CHECK], job[_INPUTS] = check.ctypes.data, len(check)
        self._tasks[0], job[_END_OUTPUT] = sums.shape
        job[_ADDS], job[_IS_WRONG] = adds, 0
        self._team.run(self._collect)
        return not job[_IS_WRONG]
