"""A pass as data: a list of steps, bound to their buffers once, that compiled code walks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.program.compiler import entry_point, flatten

Count = NDArray[np.int64]  # one element, read when the step is reached, so an earlier step may set it

# The int64 fields of a step's record. `ENTRY`, `WORDS` and `COUNT` are addresses. So is `STREAM`, unless it is 0:
# the step's tasks read from there on, `STREAM_BYTES` each, which tells a waiting thread what to prefetch.
ENTRY, WORDS, COUNT, TASKS_PER_COUNT, STREAM, STREAM_BYTES = range(6)
RECORD = 6


def count(value: int = 0) -> Count:
    return np.array([value], np.int64)


class Step:
    """`kernel(task, scratch, *arguments)` for `over[0] * times` tasks, in any order and on any threads.

    Every task ends before the next step starts. `scratch` is the thread's own `team.SCRATCH_FLOATS` floats.
    `streams` is an array that the tasks read from end to end in their order, such as a launch's weights.
    """

    def __init__(
        self,
        kernel: Callable[..., None],
        *arguments: Any,
        over: Count | None = None,
        times: int = 1,
        streams: NDArray[Any] | None = None,
    ) -> None:
        words: list[int] = []
        self.name = kernel.__name__
        self.entry = entry_point(kernel, flatten(arguments, words))
        self.words = np.array(words, np.int64)
        self._arguments = arguments  # keeps alive what the words point to
        self._over = count(1) if over is None else over
        self._times = times
        stream = stream_bytes = 0
        if streams is not None:
            stream, stream_bytes = streams.ctypes.data, streams.nbytes // times
        self.record = (self.entry.address, self.words.ctypes.data, self._over.ctypes.data, times, stream, stream_bytes)

    @property
    def tasks(self) -> int:
        """How many tasks the step would have if it were reached now."""
        return int(self._over[0]) * self._times


class Program:
    """Steps with their records in one table, which starts at `address`."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = tuple(steps)
        self._records = np.array([step.record for step in steps], np.int64)
        self.address: int = self._records.ctypes.data
