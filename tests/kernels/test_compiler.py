import os
import shutil
import subprocess
import sys
from pathlib import Path

import npu_forward

SCRIPT = """
import numpy as np
from npu_forward.kernels.probe import write_answer
from npu_forward.kernels.program import Step
import ctypes
answer = np.zeros(1, np.int64)
step = Step(write_answer, answer)
ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(step.entry.address)(0, 0, step.record[1])
print(answer[0])
"""
PROBE = """
from npu_forward.kernels.compiler import compiled
from npu_forward.kernels.probe_constant import ANSWER

@compiled
def write_answer(task, scratch, answer):
    answer[0] = ANSWER
"""


def test_the_cache_lives_outside_the_install_and_notices_edits_in_other_files(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(npu_forward.__file__).parent, tmp_path / "npu_forward", ignore=ignored)
    (package / "kernels/probe.py").write_text(PROBE)
    variables = os.environ | {"NPU_FORWARD_HOME": str(tmp_path / "home"), "NUMBA_CACHE_DIR": ""}

    def run(answer):
        (package / "kernels/probe_constant.py").write_text(f"ANSWER = {answer}\n")
        command = [sys.executable, "-B", "-c", SCRIPT]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=True)
        return int(done.stdout), "compiling kernels" in done.stderr

    assert [run(1), run(1), run(2)] == [(1, True), (1, False), (2, True)]
    assert not list(package.rglob("__pycache__"))
