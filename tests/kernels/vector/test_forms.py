"""The vector forms that this CPU would not choose, each in a process that is compiled for an older one."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from npu_forward.kernels.vector import dots

TARGETS = {"avx2": ("haswell", "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"), "portable": ("x86-64", "+sse2")}
TESTS = [
    "kernels",
    "runtime/models/decoder/test_one_answer.py",
    "runtime/models/decoder/test_right_answer.py::test_logits_match_transformers[llama]",
]


@pytest.mark.skipif(platform.machine() != "x86_64" or dots.FORM == "portable", reason="needs a CPU with AVX2")
@pytest.mark.parametrize("form", TARGETS)
@pytest.mark.slow
def test_form_passes_the_same_tests(form):
    variables = os.environ | dict(zip(("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"), TARGETS[form], strict=True))
    script = (
        f"import sys, pytest; from npu_forward.kernels.vector.dots import FORM; assert FORM == {form!r};"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    folder = Path(__file__).parents[2]
    arguments = ["-q", "-x", "-n0", "-p", "no:cacheprovider", "--ignore", __file__]
    arguments += [str(folder / test) for test in TESTS]
    done = subprocess.run([sys.executable, "-c", script, *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_arm_form_compiles_to_sdot():
    sums, byte_vector = ir.VectorType(ir.IntType(32), 4), ir.VectorType(ir.IntType(8), 16)
    function = ir.Function(ir.Module(), ir.FunctionType(sums, [sums, byte_vector, byte_vector]), "dot")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(dots.arm_bytes(builder, *function.args))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+dotprod")
    assert "sdot\tv0.4s, v1.16b, v2.16b" in machine.emit_assembly(llvm.parse_assembly(str(function.module)))
