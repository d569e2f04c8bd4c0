import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import npu_forward
from npu_forward.kernels.program.buffers import ceil_div, round_up
from npu_forward.kernels.program.compiler import compiled
from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.program.team import Team

SCRIPT = """
import numpy as np
from npu_forward.kernels.probe import write_answer
from npu_forward.kernels.program.steps import Step
import ctypes
answer = np.zeros(1, np.int64)
step = Step(write_answer, answer)
ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(step.entry.address)(0, 0, step.record[1])
print(answer[0])
"""
PROBE = """
from npu_forward.kernels.program.compiler import compiled
from npu_forward.kernels.probe_constant import ANSWER

@compiled
def write_answer(task, scratch, answer):
    answer[0] = ANSWER
"""


@pytest.fixture
def run(tmp_path):
    """`run(answer, home)` is what a kernel wrote in a new process, and whether it had to be compiled."""
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(npu_forward.__file__).parent, tmp_path / "npu_forward", ignore=ignored)
    (package / "kernels/probe.py").write_text(PROBE)

    def run_kernel(answer, home=tmp_path / "home"):
        (package / "kernels/probe_constant.py").write_text(f"ANSWER = {answer}\n")
        command = [sys.executable, "-B", "-c", SCRIPT]
        variables = os.environ | {"NPU_FORWARD_HOME": str(home), "NUMBA_CACHE_DIR": ""}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True)
        return int(done.stdout), "compiling kernels" in done.stderr

    return run_kernel


def test_the_cache_lives_outside_the_install_and_notices_edits_in_other_files(run, tmp_path):
    assert [run(1), run(1), run(2)] == [(1, True), (1, False), (2, True)]
    assert not list((tmp_path / "npu_forward").rglob("__pycache__"))


def test_a_damaged_kernel_is_compiled_again(run, tmp_path):
    run(1)
    [path] = (tmp_path / "home/compiled").iterdir()
    content = path.read_bytes()
    for damaged in (content[:100], content[:300] + bytes(50) + content[350:]):
        path.write_bytes(damaged)
        assert run(1) == (1, True)
    assert run(1) == (1, False)


def test_kernels_run_where_they_cannot_be_kept(run, tmp_path):
    (tmp_path / "file").touch()
    assert run(1, home=tmp_path / "file/home") == (1, True)


@compiled
def _cover(task, _scratch, parts, rounded):
    parts[task] = ceil_div(task, 4)
    rounded[task] = round_up(task, 4)


def test_sizes_round_up_alike_in_python_and_in_kernels():
    parts, rounded = np.zeros((2, 6), np.int64)
    Team(1).run_steps(Step(_cover, parts, rounded, times=6))
    assert parts.tolist() == [ceil_div(size, 4) for size in range(6)] == [0, 1, 1, 1, 1, 2]
    assert rounded.tolist() == [round_up(size, 4) for size in range(6)] == [0, 4, 4, 4, 4, 8]
