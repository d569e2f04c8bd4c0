"""For a machine with an NPU: `NPU_FORWARD_MLIR_AIE=~/mlir-aie pytest -m npu`. The rig runs these too."""

import json

import numpy as np
import pytest

from npu_forward import Engine
from npu_forward.kernels.backends.xdna.build import build_kernels
from npu_forward.kernels.backends.xdna.toolchain import STOCK_DESIGN, Design, python_of
from npu_forward.kernels.launch.weights import Weights, tiled
from npu_forward.runtime.device.npu import open_npu, usable_npu
from npu_forward.tools.kit import npu as npu_commands
from tests.support import tiny
from tests.support.npu import mlir_aie, prefer_the_npu, with_kernels

pytestmark = pytest.mark.npu
# By NPU_PREFILL_SPLIT
FAMILIES_USED = {None: {"xdna/16", "xdna/128", "xdna/256"}, "0": {"xdna/16", "xdna/128"}, "1": {"xdna/16"}}


def launches(engine):
    return engine.batcher.forward.lease.describe()["launches"]


def test_the_doctor_runs_a_launch(checkpoint, capsys):
    with_kernels(checkpoint())
    capsys.readouterr()
    npu_commands.doctor(model=str(checkpoint()), as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert report["npu_works"]
    assert {check["check"]: check["result"] for check in report["checks"]}["launch"] == "ok"


@pytest.mark.parametrize(("family", "weights"), [("llama", "int8"), ("qwen2", "int4"), ("granitemoe", "int8")])
def test_logits_are_the_cpus_bit_for_bit(checkpoint, load, family, weights):
    with_kernels(checkpoint(family, weights), weights=weights)
    ids = tiny.random_ids(273)
    expected = load(family, weights=weights).logits(ids)
    for backend, split in [("xdna", None), ("xdna", "0"), ("xdna", "1"), ("auto", None), ("auto", "1")]:
        with load(family, weights=weights, backend=backend, split=split) as engine:
            if backend == "auto":
                prefer_the_npu(engine)
            for length in (1, 16, 17, 64, 65, 128, 140, 273):
                assert engine.logits(ids[:length]).tobytes() == expected[:length].tobytes(), (backend, split, length)
            if (backend, split) == ("auto", None):  # its costs are seeded, so it need not try every family
                assert {"xdna/16"} <= set(launches(engine)) <= FAMILIES_USED[split]
            else:
                assert set(launches(engine)) == FAMILIES_USED[split]


@pytest.mark.parametrize("share", ["0.1", "0.5", "0.9"])
@pytest.mark.parametrize(("family", "weights"), [("llama", "int8"), ("qwen2", "int4"), ("granitemoe", "int8")])
def test_logits_are_the_same_at_every_share(checkpoint, load, monkeypatch, family, weights, share):
    with_kernels(checkpoint(family), weights=weights)
    ids = tiny.random_ids(273)
    expected = load(family, weights=weights).logits(ids)
    monkeypatch.setenv("NPU_SHARE", share)
    engine = load(family, weights=weights, backend="auto")
    for length in (1, 17, 65, 140, 273):
        assert engine.logits(ids[:length]).tobytes() == expected[:length].tobytes(), length
    assert set(launches(engine)) == {f"{route}-shared" for route in FAMILIES_USED[None]}


def test_auto_measures_for_itself_and_gives_the_same_text(checkpoint, load):
    with_kernels(checkpoint("mistral"))
    prompt, options = tiny.random_ids(140), {"max_tokens": 20, "ignore_eos": True}
    engine = load("mistral", backend="auto", threads=3)
    assert engine.generate(prompt, **options).ids == load("mistral").generate(prompt, **options).ids
    assert set(launches(engine)) == {"cpu", *FAMILIES_USED[None]}


def test_matrices_past_the_designs_limits_are_split(team, tmp_path):
    shapes, random = {(8256, 1024), (64, 33024), (8192, 512)}, np.random.RandomState(0)
    design = Design.open(mlir_aie() / STOCK_DESIGN, python_of(mlir_aie()))
    kernels = build_kernels(tmp_path, tmp_path / "cache", usable_npu().generation, shapes, [16], design)
    backend = open_npu(team, tmp_path, kernels, shapes, tmp_path, auto=False)
    for inputs, outputs in shapes:
        matrix = random.randint(-127, 128, (outputs, inputs), np.int8)
        weights = Weights("big", tiled(matrix)[None], matrix.sum(axis=1, dtype=np.int32)[None])
        for rows, columns in [(5, 64), (5, outputs), *((3, cut) for cut in backend.cuts(weights))]:
            activations, sums = random.randint(-127, 128, (rows, inputs), np.int8), np.zeros((rows, outputs), np.int32)
            flight = backend.start(backend.families[0], weights, activations, sums[:, :columns])
            flight.wait()
            flight.collect()
            assert (sums[:, :columns] == activations.astype(np.int32) @ matrix[:columns].T).all()
            assert not sums[:, columns:].any()
        assert backend.held_outputs(weights) == outputs
    backend.close()


@pytest.mark.hub
def test_a_real_model_gives_the_cpus_logits(monkeypatch):
    model = with_kernels("HuggingFaceTB/SmolLM2-135M-Instruct")
    with Engine.load(model, backend="cpu") as engine:
        ids = engine.encode("The sky is blue because air scatters short waves most. " * 7)[:70]
        expected = engine.logits(ids)
    for split, route in [("0", "xdna/128"), ("1", "xdna/16")]:
        monkeypatch.setenv("NPU_PREFILL_SPLIT", split)
        with Engine.load(model, backend="xdna") as engine:
            assert engine.logits(ids).tobytes() == expected.tobytes()
            assert set(launches(engine)) == {route}
