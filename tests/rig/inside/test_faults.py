"""Runs only inside the rig, whose driver reads its variables at each call."""

import gc
import json
import shutil
from unittest.mock import Mock

import pytest

from npu_forward import Engine, ForwardError
from npu_forward.errors import LaunchError
from npu_forward.kernels.backends.xdna import xrt
from npu_forward.kernels.backends.xdna.manifest import Limits, digest, read_kernels
from npu_forward.kernels.backends.xdna.toolchain import STOCK_DESIGN
from npu_forward.runtime.device.doctor import examine
from npu_forward.runtime.options import LoadOptions
from npu_forward.settings import read_settings
from npu_forward.tools.kit import npu as npu_commands
from npu_forward.tools.kit.bench import bench
from tests.support import tiny
from tests.support.npu import mlir_aie, prefer_the_npu, with_kernels

PROMPT, OPTIONS = tiny.random_ids(140), {"max_tokens": 12, "ignore_eos": True}
FAULTS = {"error": "ERT_CMD_STATE_ERROR", "timeout": "watchdog", "hang": "hung", "wrong": "wrong numbers"}
FAULTS |= {"refused": "EXEC_CMD"}
LITTLE_MEMLOCK = 69 << 20


@pytest.fixture(scope="module")
def kernels(checkpoint, tmp_path_factory):
    with_kernels(checkpoint(), output=(folder := tmp_path_factory.mktemp("kernels")))
    return folder


@pytest.fixture
def expected(load):
    return load().generate(PROMPT, **OPTIONS).ids


@pytest.fixture
def on_npu(load, kernels):
    gc.collect()  # an earlier test's traceback may still hold the device

    def load_engine(backend, **options):
        engine = load(backend=backend, speculate="off", **{"kernels": kernels} | options)
        return prefer_the_npu(engine) if state(engine)["backend"] == "xdna+cpu" else engine

    return load_engine


def launcher(engine):
    return engine.batcher.forward.lease.launcher


def contexts():
    gc.collect()
    return [each for each in gc.get_objects() if type(each) is xrt.Context]


def state(engine):
    return engine.batcher.forward.lease.describe()


def generate_with_fault(engine, fault, monkeypatch):
    """The fault starts when the third token is out."""
    generation = engine.prepare([PROMPT], **OPTIONS)
    [answer] = generation.answers
    for _ in engine.follow(generation):
        if len(answer.tokens) == 3:
            assert state(engine)["faults"] == 0 < state(engine)["resident_bytes"]
            monkeypatch.setenv("RIG_FAULT", fault)
    return [token.id for token in answer.tokens]


@pytest.mark.parametrize("fault", FAULTS)
def test_one_fault_rebuilds_the_context_and_the_npu_carries_on(on_npu, expected, monkeypatch, capsys, fault):
    engine = on_npu("auto")
    assert generate_with_fault(engine, f"{fault}:2:1", monkeypatch) == expected
    assert (state(engine)["backend"], state(engine)["faults"]) == ("xdna+cpu", 1)
    assert "cpu" not in state(engine)["launches"]
    [warning] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert FAULTS[fault] in warning


@pytest.mark.parametrize(("fault", "words"), [*FAULTS.items(), ("contexts", "no hardware context left")])
def test_a_lasting_fault_moves_the_work_to_the_cpu(on_npu, expected, monkeypatch, capsys, fault, words):
    engine = on_npu("auto")
    assert generate_with_fault(engine, f"{fault}:2", monkeypatch) == expected
    assert (state(engine)["backend"], state(engine)["faults"], state(engine)["resident_bytes"]) == ("cpu", 2, 0)
    [warning] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert words in warning


@pytest.mark.parametrize("fault", FAULTS)
def test_under_xdna_a_fault_is_an_error_for_that_request_only(on_npu, expected, monkeypatch, fault):
    engine = on_npu("xdna")
    with pytest.raises(LaunchError, match=FAULTS[fault]):
        generate_with_fault(engine, f"{fault}:2:1", monkeypatch)
    assert engine.generate(PROMPT, **OPTIONS).ids == expected
    assert "cpu" not in state(engine)["launches"]


@pytest.mark.parametrize("way", ["syncobj", "command"])
def test_a_slow_launch_is_waited_for_in_slices(on_npu, expected, monkeypatch, way):
    monkeypatch.setenv("RIG_WAIT", way)
    engine = on_npu("xdna")
    assert generate_with_fault(engine, "slow:0", monkeypatch) == expected
    for fault in ("timeout", "hang"):
        monkeypatch.setenv("RIG_FAULT", f"{fault}:2:1")
        with pytest.raises(LaunchError, match=FAULTS[fault]):
            engine.generate(PROMPT, **OPTIONS)


def test_a_launch_that_does_not_start_leaks_no_context(on_npu, expected, monkeypatch):
    engine = on_npu("xdna")
    for attempt in range(20):
        monkeypatch.setenv("RIG_FAULT", f"refused:{attempt % 5}:1")
        with pytest.raises(LaunchError, match="EXEC_CMD"):
            engine.generate(PROMPT[:3], **OPTIONS)
        gc.collect()
    assert engine.generate(PROMPT, **OPTIONS).ids == expected


def test_ctrl_c_in_a_wait_leaves_the_engine_usable_and_leaks_no_context(on_npu, expected, monkeypatch):
    engine = on_npu("xdna")
    for attempt in range(20):
        monkeypatch.setenv("RIG_FAULT", f"interrupt:{attempt % 5}:1")
        with pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPT[:3], **OPTIONS)
    assert engine.generate(PROMPT, **OPTIONS).ids == expected


@pytest.mark.parametrize("direction", ["send", "receive"])
def test_the_rig_gives_wrong_numbers_for_a_missed_sync(on_npu, monkeypatch, direction):
    engine = on_npu("xdna")
    engine.logits(PROMPT)
    monkeypatch.setattr(xrt.Buffer, direction, lambda *_: None)
    with pytest.raises(LaunchError, match="wrong numbers"):
        engine.logits(PROMPT)


def test_only_live_rows_are_synced_and_nothing_is_allocated_again(on_npu, monkeypatch):
    engine, sizes, sync = on_npu("xdna"), set(), xrt.Buffer._sync
    engine.logits([1, 2, 3])
    monkeypatch.setattr(xrt.Buffer, "_sync", lambda buffer, way, size: sizes.add(size) or sync(buffer, way, size))
    monkeypatch.setattr(xrt.Buffer, "__init__", None)
    engine.logits([1, 2, 3])
    assert sizes == {3 * 128, 3 * 256, 3 * 512 * 4}


def test_verdicts_are_remembered_until_the_doctor_tests_again(on_npu, kernels, monkeypatch):
    home = read_settings().home
    shutil.rmtree(home / "npu/verified", ignore_errors=True)
    monkeypatch.setenv("RIG_FAULT", "wrong:0:1")
    for _ in range(2):  # the second time, the device is sound
        with pytest.raises(LaunchError, match="differs from the CPU in 1 of 32768 sums, first at row 0, output 7"):
            on_npu("xdna").logits([1])
    assert {finding.result for finding in examine([kernels], home)} == {"ok"}
    monkeypatch.setenv("RIG_FAULT", "error:9")  # a pass has nine launches, so there is none to spare
    on_npu("xdna").logits([1])


@pytest.mark.parametrize("field", [2, 6, 7])  # the core's rows, K and N, in the stream's first operation
def test_a_stream_that_breaks_a_limit_is_never_used(on_npu, kernels, expected, tmp_path, field):
    folder = shutil.copytree(kernels, tmp_path / "kernels")
    file = read_kernels(folder).families[0].streams["128x512"]
    content = bytearray((folder / file.name).read_bytes())
    content[32 + 4 * field] += 16
    (folder / file.name).write_bytes(content)
    manifest = folder / "kernels.json"
    manifest.write_text(manifest.read_text().replace(file.sha256, digest(content)))
    engine = on_npu("auto", kernels=folder)
    assert engine.generate(PROMPT, **OPTIONS).ids == expected
    assert state(engine)["backend"] == "cpu"
    assert [finding.check for finding in examine([folder], tmp_path) if finding.result == "failed"] == ["launch"]


@pytest.mark.parametrize(("backend", "rest"), [("auto", "stay on the CPU"), ("xdna", "are uploaded for each launch")])
def test_weights_never_pass_the_memlock_limit(on_npu, expected, monkeypatch, capsys, backend, rest):
    monkeypatch.setattr("npu_forward.kernels.backends.xdna.backend.memlock_limit", lambda: LITTLE_MEMLOCK)
    engine = on_npu(backend)
    assert engine.generate(PROMPT, **OPTIONS).ids == expected
    assert 0 < state(engine)["resident_bytes"] < 600_000
    assert ("cpu" in state(engine)["launches"]) == (backend == "auto")
    assert capsys.readouterr().err.count(rest) == 1


def test_weights_never_take_the_last_of_the_memory(on_npu, expected, monkeypatch):
    monkeypatch.setattr("npu_forward.kernels.backends.xdna.backend.available_bytes", lambda: 400 << 20)
    engine = on_npu("auto")
    assert engine.generate(PROMPT, **OPTIONS).ids == expected
    assert (state(engine)["resident_bytes"], set(state(engine)["launches"])) == (0, {"cpu"})


def test_saved_costs_spare_the_next_process_its_probes(load, kernels):
    with load(backend="auto", kernels=kernels, threads=5) as first:
        first.logits(PROMPT)
        assert "xdna/128" in state(first)["launches"]
    second = load(backend="auto", kernels=kernels, threads=5)
    assert launcher(second).router.book.shapes
    second.logits(PROMPT)
    assert "xdna/128" not in state(second)["launches"]


def test_models_with_their_own_kernel_folders_share_hardware_contexts(load, on_npu, expected, tmp_path):
    wider = with_kernels(tiny.write_checkpoint(tmp_path, vocab_size=600))  # its head needs a stream of its own
    with Engine.load(wider, backend="cpu") as on_cpu:
        expected_of_wider = on_cpu.generate(PROMPT, **OPTIONS).ids
    earlier = contexts()  # other tests' are held, so that they are not collected meanwhile
    first = on_npu("xdna")
    assert first.generate(PROMPT, **OPTIONS).ids == expected
    with Engine.load(wider, backend="xdna", speculate="off") as second:
        assert launcher(second) is launcher(first)
        assert second.generate(PROMPT, **OPTIONS).ids == expected_of_wider
        assert first.generate(PROMPT, **OPTIONS).ids == expected
        # Each model uses at least two of the three families, and a family has one context between them.
        assert 2 <= len(contexts()) - len(earlier) <= 3
        resident_with_both = state(first)["resident_bytes"]
    assert 0 < state(first)["resident_bytes"] < resident_with_both
    assert first.generate(PROMPT, **OPTIONS).ids == expected


@pytest.fixture(scope="module")
def broad(tmp_path_factory):
    """A model whose projections can be cut at several of the NPU's tiles, and whose head is two tiles."""
    return with_kernels(
        tiny.write_checkpoint(tmp_path_factory.mktemp("broad"), intermediate_size=1024, vocab_size=16500)
    )


@pytest.fixture(scope="module")
def expected_of_broad(broad):
    with Engine.load(broad, backend="cpu") as engine:
        return engine.generate(PROMPT, **OPTIONS).ids


@pytest.mark.parametrize("lasts", [False, True])
@pytest.mark.parametrize("fault", ["error", "timeout", "wrong", "refused", "contexts", "slow"])  # hangs: test_rig.py
def test_no_fault_in_a_shared_launch_changes_a_token(broad, expected_of_broad, monkeypatch, capsys, fault, lasts):
    monkeypatch.setenv("NPU_SHARE", "0.75")
    gc.collect()
    with Engine.load(broad, speculate="off") as engine:
        assert generate_with_fault(engine, f"{fault}:8" if lasts else f"{fault}:8:1", monkeypatch) == expected_of_broad
        faults = 0 if fault == "slow" else 2 if lasts else 1
        assert (state(engine)["faults"], state(engine)["backend"]) == (faults, "cpu" if faults == 2 else "xdna+cpu")
        assert "xdna/16-shared" in state(engine)["launches"]
    assert capsys.readouterr().err.count("the CPU did its part") == min(faults, 1)


def test_only_the_npus_part_of_the_weights_is_uploaded(broad, expected_of_broad, monkeypatch):
    resident = {}
    for share in ("0", "0.5"):
        monkeypatch.setenv("NPU_SHARE", share)
        with Engine.load(broad, backend="xdna", speculate="off") as engine:
            assert engine.generate(PROMPT, **OPTIONS).ids == expected_of_broad
            resident[share] = state(engine)["resident_bytes"]
    assert 0.5 <= resident["0.5"] / resident["0"] < 0.7  # the smaller projections are padded to a tile either way


def test_ctrl_c_in_the_cpus_part_leaves_the_engine_usable(on_npu, expected, monkeypatch):
    monkeypatch.setenv("NPU_SHARE", "0.5")
    engine = on_npu("xdna")
    engine.generate(PROMPT, **OPTIONS)
    before = len(contexts())
    with monkeypatch.context() as patch:
        patch.setattr(launcher(engine)._dispatcher, "_team", Mock(run=Mock(side_effect=KeyboardInterrupt)))
        with pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPT[:3], **OPTIONS)
    assert engine.generate(PROMPT[::-1], **OPTIONS).ids
    assert engine.generate(PROMPT, **OPTIONS).ids == expected
    assert len(contexts()) <= before


def test_a_folder_with_two_families_and_no_cuts_still_serves(broad, expected_of_broad, tmp_path, monkeypatch):
    monkeypatch.setattr(Limits, "cut_tiles", lambda *_: {})
    monkeypatch.setattr("npu_forward.kernels.backends.xdna.build.WIDEST_ROWS", 128)
    with_kernels(broad, output=tmp_path)
    monkeypatch.undo()
    assert len(read_kernels(tmp_path).families) == 2
    for share in ("", "0.5"):
        monkeypatch.setenv("NPU_SHARE", share)
        with Engine.load(broad, kernels=tmp_path) as engine:
            assert engine.generate(PROMPT, **OPTIONS).ids == expected_of_broad
            assert state(engine)["backend"] == "xdna+cpu"


def test_bench_reports_each_device_alone_and_both(checkpoint, kernels, capsys):
    bench(model=str(checkpoint()), as_json=True, loading=LoadOptions(kernels=kernels, ctx_size=128))
    report = json.loads(capsys.readouterr().out)
    assert report["backend"] == "xdna+cpu"
    for result in report["results"]:
        assert min(result["cpu_alone"], result["npu_alone"], result["tokens_per_second"]) > 0 <= result["npu_share"]


def test_costs_measures_shared_launches(broad, capsys):
    npu_commands.costs(model=str(broad), as_json=True)
    shapes = {shape["role"]: shape for shape in json.loads(capsys.readouterr().out)["shapes"]}
    families = {"xdna/16", "xdna/128", "xdna/256"}
    assert set(shapes["attn_qkv"]["routes"]) == {"cpu", *families}  # too narrow to cut
    widest = max(shapes.values(), key=lambda shape: shape["shape"]["outputs"])
    assert set(widest["routes"]) == {"cpu", *families, *(f"{family}-shared" for family in families)}


def test_a_true_narrow_design_needs_no_change_of_code(checkpoint, on_npu, expected, tmp_path):
    design = tmp_path / "narrow.py"
    design.write_text((mlir_aie() / STOCK_DESIGN).read_text().replace("CORE_ROWS = 4", "CORE_ROWS = 1"))
    with_kernels(checkpoint(), output=tmp_path, narrow_design=design)
    engine = on_npu("xdna", kernels=tmp_path)
    assert engine.generate(PROMPT, **OPTIONS).ids == expected
    assert launcher(engine).router.routes.widths == (16, 128, 256)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest.update(device="npu1"), "are for npu1"),
        (lambda manifest: manifest["families"][0]["streams"].clear(), "has no NPU kernels for 128x320, "),
        (lambda manifest: manifest.clear(), "does not list NPU kernels"),
    ],
)
def test_unusable_kernels_are_named(on_npu, kernels, tmp_path, change, words):
    folder = shutil.copytree(kernels, tmp_path / "kernels")
    manifest = json.loads((folder / "kernels.json").read_text())
    change(manifest)
    (folder / "kernels.json").write_text(json.dumps(manifest))
    assert words in state(on_npu("auto", kernels=folder))["status"]
    with pytest.raises(ForwardError, match=words):
        on_npu("xdna", kernels=folder)
