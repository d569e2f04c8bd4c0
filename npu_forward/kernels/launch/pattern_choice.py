"""Whether pairs pay depends on a CPU's pipes. It is measured once, and remembered beside the compiled kernels."""

import contextlib
import functools
import math
import time
from pathlib import Path

import llvmlite.binding
import numpy as np

from npu_forward.files import write_whole
from npu_forward.kernels.launch.narrow import arguments_for, multiply_narrow
from npu_forward.kernels.launch.patterns import PAIRED, PLAIN, can_pair, plain_pattern
from npu_forward.kernels.launch.tasks import TASKS_PER_PANEL, RowGroups
from npu_forward.kernels.launch.weights import GROUP, PANEL, Weights, stripe_count
from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.compiler import code_folder
from npu_forward.kernels.program.steps import Program, Step
from npu_forward.kernels.program.team import Team
from npu_forward.weight_formats import WeightFormat

_ROWS, _INPUTS, _PANELS = 192, 1024, 4  # a tenth of a millisecond
_ROUNDS = 50


@functools.cache
def fastest_pattern(weight_format: WeightFormat) -> str:
    """For many rows."""
    if not can_pair(weight_format):
        return plain_pattern(weight_format)
    path = _record()
    with contextlib.suppress(OSError, ValueError):  # nothing is remembered yet, or it is damaged
        if (remembered := path.read_text()) in (PLAIN, PAIRED):
            return remembered
    seconds = time_patterns(weight_format)
    fastest = min(seconds, key=seconds.__getitem__)
    with contextlib.suppress(OSError):  # then it is measured again next time
        write_whole(path, fastest.encode())
    return fastest


def _record() -> Path:
    return code_folder() / f"{llvmlite.binding.get_host_cpu_name()}.pattern"


def time_patterns(weight_format: WeightFormat) -> dict[str, float]:
    """The seconds that one thread takes for a small launch. Turns alternate, and each pattern's best one counts."""
    outputs = _PANELS * PANEL
    panels = zeros((1, _PANELS, stripe_count(_INPUTS, weight_format.bits), PANEL, GROUP), np.int8)
    weights = Weights("trial", panels, zeros((1, outputs), np.int32), weight_format)
    activations, sums = zeros((_ROWS, _INPUTS), np.int8), zeros((_ROWS, outputs), np.int32)
    groups = RowGroups()
    groups.set_rows(_ROWS)
    programs = {}
    for pattern in (PLAIN, PAIRED):
        arguments = arguments_for(weights, activations, sums, 0, pattern)
        programs[pattern] = Program([Step(multiply_narrow, groups.table, arguments, times=TASKS_PER_PANEL * _PANELS)])
    best = dict.fromkeys(programs, math.inf)
    with contextlib.closing(Team(1)) as team:
        for _ in range(_ROUNDS):
            for pattern, program in programs.items():
                start = time.perf_counter()
                team.run(program)
                best[pattern] = min(best[pattern], time.perf_counter() - start)
    return best
