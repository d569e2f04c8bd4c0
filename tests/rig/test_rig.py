"""Runs the backend on the real pyxrt: the `npu` suite, the suite in `inside`, and whole commands."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.rig import rig
from tests.support import tiny

pytestmark = pytest.mark.skipif(bool(reason := rig.why_unavailable()), reason=str(reason))
PROMPT = tiny.random_ids(140)
ASK = ["--ids", " ".join(map(str, PROMPT)), "-n", "30", "--no-eos", "--speculate", "off"]
FAMILIES = {"xdna/16", "xdna/128", "xdna/256"}
SEED_COSTS = """
import sys
from npu_forward import Engine
from tests.support.npu import prefer_the_npu, with_kernels
prefer_the_npu(Engine.load(with_kernels(sys.argv[1])), int(sys.argv[2])).close()
"""


def in_rig(*arguments, **options):
    """The exit status, and stdout and stderr in the order that they were written."""
    line = rig.command(arguments, **options)
    done = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=rig.PROJECT)
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("device", "folder", "markers"),
    [
        *(pytest.param(device, "tests/npu", "not hub", marks=pytest.mark.slow) for device in rig.DEVICES),
        pytest.param("npu2", "tests/rig/inside", "", marks=pytest.mark.slow),
        *(pytest.param(device, "tests/npu", "hub", marks=pytest.mark.hub) for device in rig.DEVICES),
    ],
)
def test_a_suite_passes(device, folder, markers):
    status, output = in_rig(
        "python3", "-m", "pytest", "-pno:cacheprovider", "-n0", "-m", markers, folder, device=device
    )
    assert status == 0, output
    assert re.search(r"\d+ passed", output)
    assert "skipped" not in output


@pytest.fixture(scope="module")
def seeded_home(checkpoint, tmp_path_factory):
    """By the number of passes before the weights are worth uploading."""
    homes = {}

    def copy_of(passes, destination):
        if passes not in homes:
            homes[passes] = tmp_path_factory.mktemp("home")
            status, output = in_rig("python3", "-c", SEED_COSTS, checkpoint(), passes, home=homes[passes])
            assert status == 0, output
        return shutil.copytree(homes[passes], destination / "home")

    return copy_of


@pytest.fixture
def npu_run(checkpoint, seeded_home, tmp_path):
    def run(*options, passes_before_upload=0, **variables):
        home = seeded_home(passes_before_upload, tmp_path)
        status, output = in_rig("npu-run", "-m", checkpoint(), *ASK, *options, home=home, **variables)
        assert "Traceback" not in output
        return status, [int(line) for line in output.splitlines() if line.isdigit()], output

    return run


@pytest.fixture
def expected(load):
    return load().generate(PROMPT, max_tokens=30, ignore_eos=True).ids


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("fault", ["error", *map(slow, ["hang", "timeout", "wrong", "contexts", "memlock"])])
def test_under_auto_a_fault_after_the_first_token_changes_nothing(npu_run, expected, fault):
    late = fault == "memlock"  # only an upload can meet it
    status, ids, output = npu_run(passes_before_upload=5 * late, RIG_FAULT=f"{fault}:{3 if late else 60}")
    assert (status, ids) == (0, expected), output
    assert output.index(f"\n{ids[0]}\n") < output.index(f"rig: injected {fault}")
    assert output.count("stay on the CPU" if late else "the CPU carries on") == 1, output


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["hang:150:1", "hang:150", "memlock:3"])
def test_a_hang_or_a_lack_of_memory_in_shared_launches_changes_nothing(npu_run, expected, fault):
    status, ids, output = npu_run(RIG_FAULT=fault, NPU_SHARE=0.5)
    assert (status, ids) == (0, expected), output
    assert "rig: injected" in output


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "fault", "status"), [("auto", "interrupt", 130), ("xdna", "hang", 1)])
def test_ctrl_c_or_a_hang_under_xdna_ends_cleanly(npu_run, expected, backend, fault, status):
    ended, ids, output = npu_run("--backend", backend, RIG_FAULT=f"{fault}:60:1")
    assert ended == status, output
    assert 0 < len(ids) < len(expected)
    assert ids == expected[: len(ids)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RIG_MEMLOCK_MB": 8}, "the memlock limit is used up"),
        ({"RIG_MEMLOCK_MB": 69}, "the rest stay on the CPU"),
        ({"RIG_CONTEXTS_TAKEN": 15}, "no hardware context left"),
    ],
)
def test_under_auto_a_starved_npu_changes_nothing(npu_run, expected, variables, words):
    status, ids, output = npu_run(**variables)
    assert (status, ids) == (0, expected), output
    assert output.count(words) == 1, output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "check", "cure"),
    [
        ({"RIG_MEMLOCK_MB": 8}, "memlock", "limits.conf"),
        ({"RIG_CONTEXTS_TAKEN": 16}, "launch", "close other programs"),
        ({"RIG_FAULT": "wrong:0"}, "launch", "npu-kit kernels"),
        ({"node_is_open": False}, "node", "usermod"),
    ],
)
def test_the_doctor_names_the_cause_and_its_cure(seeded_home, tmp_path, variables, check, cure):
    status, output = in_rig("npu-kit", "doctor", "--json", home=seeded_home(0, tmp_path), **variables)
    [failure] = [each for each in json.loads(output.splitlines()[-1])["checks"] if each["result"] == "failed"]
    assert (status, failure["check"]) == (1, check)
    assert cure in failure["cure"]


@pytest.mark.slow
def test_the_documented_command_runs_an_npu_run_line(checkpoint, load):
    expected = load(weights="int6").generate(PROMPT, max_tokens=30, ignore_eos=True).ids
    line = ["npu-run", "-m", checkpoint(), "--backend", "xdna", *ASK, "--json"]
    done = subprocess.run([sys.executable, rig.__file__, "run", *line], capture_output=True, check=True)
    answer = json.loads(done.stdout)
    assert (answer["ids"], answer["backend"], set(answer["launches"])) == (expected, "xdna", FAMILIES)
