"""The launcher on a clock that only launches move."""

import json

import numpy as np
import pytest

from npu_forward.errors import InputError, LaunchError
from npu_forward.kernels.backends.contract import STANDARD_FAMILIES, KernelFamily
from npu_forward.kernels.backends.cpu import CpuBackend, EmulateBackend
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import Weights, tiled
from npu_forward.kernels.program.steps import Program
from npu_forward.runtime.device import dispatch
from npu_forward.runtime.device.launcher import Launcher
from npu_forward.scheduler.costs import CPU, Shape
from tests.support import tiny

SHAPE, LAYERS, MAX_ROWS = Shape(64, 512), 6, 300
UNMEASURED = (
    "[batch] a 17-row chunk keeps one 128-row launch, not 2 launch(es) of 16 rows: the wide launch is unmeasured"
)
SPLITS = "[batch] a 17-row chunk runs as 2 launch(es) of 16 rows instead of one 128-row launch"


class PricedFlight:
    def __init__(self, device, flight, seconds):
        self.device, self.flight, self.is_warm = device, flight, flight.is_warm
        self.due = device.seconds + seconds

    def wait(self):
        self.device.seconds = max(self.device.seconds, self.due)
        self.flight.wait()

    def collect(self):
        self.device.lifetime -= 1
        if self.device.lifetime < 0:
            self.flight.sums[:] = -1
            raise LaunchError("it broke")
        self.flight.collect()


class PricedDevice(EmulateBackend):
    """`prices` are by family. It has room for `room` matrices, and breaks after `lifetime` launches."""

    def __init__(self, team, prices, families=STANDARD_FAMILIES, room=1000, lifetime=10**6, upload_ms=0):
        super().__init__(team, families)
        self.prices, self.room, self.lifetime, self.upload_ms = prices, room, lifetime, upload_ms
        self.seconds, self.launched, self.held = 0.0, [], {}

    def held_outputs(self, weights):
        return self.held.get(weights, 0)

    def is_resident(self, weights):
        return weights in self.held or len(self.held) < self.room

    def release(self, weights):
        self.held.pop(weights, None)

    def upload(self, weights, outputs):
        if self.is_resident(weights):
            self.held[weights] = outputs
            self.seconds += self.upload_ms * outputs / weights.outputs / 1e3
        return weights in self.held

    def start(self, family, weights, activations, sums):
        self.launched.append((family.rows, len(activations)))
        seconds = self.prices[family.rows] * sums.shape[1] / weights.outputs / 1e3
        return PricedFlight(self, super().start(family, weights, activations, sums), seconds)


class PricedTeam:
    """Moves the device's clock for the launches that the CPU is given outside of a walk."""

    def __init__(self, team, device, ms_per_row):
        self.team, self.device, self.ms_per_row = team, device, ms_per_row

    def run(self, program):
        self.team.run(program)
        [step] = program.steps
        columns = step.weights.outputs - step.first_output
        self.device.seconds += self.ms_per_row * step.groups.table[0, 2].item() * columns / step.weights.outputs / 1e3


class KnownLaunch(Launch):
    def __init__(self, *arguments, first_output):
        super().__init__(*arguments, first_output=first_output)
        self.first_output = first_output


class Model:
    """A few launches of one shape, and with `experts` a last one whose rows are shared among that many matrices."""

    def __init__(self, experts=0):
        random, self.groups, self.steps, self.matrices = np.random.RandomState(0), RowGroups(), [], []
        self.expert_groups = RowGroups(experts)
        activations = random.randint(-127, 128, (MAX_ROWS, SHAPE.inputs), np.int8)
        for layer, count in enumerate([1] * LAYERS + [experts] * bool(experts)):
            matrices = random.randint(-127, 128, (count, SHAPE.outputs, SHAPE.inputs), np.int8)
            panels, column_sums = np.stack(list(map(tiled, matrices))), matrices.sum(axis=2, dtype=np.int32)
            weights, sums = (
                Weights(f"layers.{layer}.attn_qkv", panels, column_sums),
                np.empty((MAX_ROWS, SHAPE.outputs), np.int32),
            )
            self.steps.append(Launch(weights, activations, sums, self.groups if count == 1 else self.expert_groups))
            self.matrices.append(matrices.astype(np.float32))  # exact, with so few inputs
        self.program = Program(self.steps)

    def run(self, launcher, rows, expert_rows=()):
        """Checks every sum, and returns the pass's (family, rows) launches on the backend."""
        self.groups.set_rows(rows)
        self.expert_groups.count[0] = len(expert_rows)
        for expert, count in enumerate(expert_rows):
            self.expert_groups.table[expert] = expert, sum(expert_rows[:expert]), count
        for step in self.steps:
            step.sums[:] = 0
        launched = launcher.backend.launched = []
        launcher.run(self.program)
        for step, matrices in zip(self.steps, self.matrices, strict=True):
            for matrix, first, count in step.groups.table[: step.groups.count[0]]:
                part = slice(first, first + count)
                assert (step.sums[part] == step.activations[part].astype(np.float32) @ matrices[matrix].T).all()
        return launched


@pytest.fixture
def launcher_on(team, monkeypatch):
    def open_launcher(narrow, wide, split=None, cpu_per_row=None, share=0, **device_options):
        device = PricedDevice(team, {16: narrow, 32: wide, 128: wide}, **device_options)
        monkeypatch.setattr(dispatch, "perf_counter", lambda: device.seconds)
        monkeypatch.setattr(dispatch, "Launch", KnownLaunch)
        launcher = Launcher(team, device, split, share=share, beside_cpu=bool(cpu_per_row))
        launcher._dispatcher._team = PricedTeam(team, device, cpu_per_row or 0)
        return launcher

    return open_launcher


def test_a_fresh_process_measures_wide_then_narrow_and_splits_by_its_second_pass(launcher_on, capsys):
    model, launcher = Model(), launcher_on(3.05, 18.3)
    assert model.run(launcher, 17) == [(128, 17)] * LAYERS  # first touches, so none is timed
    assert model.run(launcher, 17) == [(128, 17)] * 3 + [(16, 16), (16, 1)] * (LAYERS - 3)
    assert model.run(launcher, 17) == [(16, 16), (16, 1)] * LAYERS
    assert model.run(launcher, 128) == [(128, 128)] * LAYERS
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("[")] == [
        f"{UNMEASURED} (attn_qkv)",
        f"{SPLITS}: measured 3.05 ms per 16-row launch against 18.30 ms per 128-row launch"
        " (attn_qkv; NPU_PREFILL_SPLIT=0 keeps the wide launch)",
        "[batch] costs are this process's wall times around each launch",
    ]


def test_narrow_is_probed_with_one_chunk_only(launcher_on, capsys):
    model, launcher = Model(), launcher_on(1, 1.2)
    model.run(launcher, 256)
    assert model.run(launcher, 256) == [(128, 128)] * 2 * LAYERS
    assert launcher.counts["emulate/16"] == 8
    assert "runs as" not in capsys.readouterr().err


@pytest.mark.parametrize(("narrow", "reason"), [(0.59, "the costs are level"), (2, "wide is cheaper")])
def test_a_declined_split_is_logged_once_with_its_reason(launcher_on, capsys, narrow, reason):
    model, launcher = Model(), launcher_on(narrow, 1.2)
    for width, ms in [(16, narrow), (128, 1.2)] * 3:
        launcher.router.costs(SHAPE).record(width, width, ms)
    assert model.run(launcher, 17) == model.run(launcher, 17) == [(128, 17)] * LAYERS
    assert capsys.readouterr().err.count(f"launch(es) of 16 rows: {reason} (attn_qkv)\n") == 1


def test_the_variable_overrides_the_rule(launcher_on, capsys):
    model, splitting = Model(), launcher_on(9, 1, split=True)
    assert [model.run(splitting, 17) for _ in range(3)] == [[(16, 16), (16, 1)] * LAYERS] * 3
    assert capsys.readouterr().err.splitlines().count(f"{SPLITS} (NPU_PREFILL_SPLIT=1)") == 1
    keeping = launcher_on(1, 9, split=False)
    assert [model.run(keeping, 17) for _ in range(3)] == [[(128, 17)] * LAYERS] * 3


@pytest.mark.parametrize(("split", "launches"), [(None, {"cpu": 6}), (False, {"cpu": 6}), (True, {"cpu/16": 12})])
def test_the_cpu_is_split_only_when_forced(team, split, launches):
    launcher = Launcher(team, CpuBackend(team), split)
    Model().run(launcher, 17)
    assert launcher.describe()["launches"] == launches


def test_a_pack_may_name_another_wide_family_or_only_one(launcher_on, capsys):
    model, two = Model(), launcher_on(1, 1.5, families=(KernelFamily(16, 16), KernelFamily(32, 32)))
    assert [model.run(two, 70) for _ in range(3)][-1] == [(16, 6), (32, 32), (32, 32), (32, 32), (32, 32), (16, 6)] * 3
    capsys.readouterr()
    assert model.run(launcher_on(1, 1, True, families=(KernelFamily(32, 32),)), 40) == [(32, 32), (32, 8)] * LAYERS
    assert capsys.readouterr().err == ""


def test_experts_that_are_not_resident_are_neither_split_nor_timed(launcher_on):
    launcher = launcher_on(1, 9, split=True, room=0)
    for _ in range(3):
        assert Model(experts=3).run(launcher, 17, [20, 3, 17])[LAYERS:] == [(128, 20), (16, 3), (128, 17)]
    assert launcher.router.costs(SHAPE).routes == {}


def test_a_pass_is_planned_once_for_each_shape(launcher_on, monkeypatch):
    model, launcher = Model(), launcher_on(1, 9)
    for _ in range(2):
        model.run(launcher, 17)
    asked, options = [], launcher.router.options
    monkeypatch.setattr(launcher.router, "options", lambda demand: asked.append(demand) or options(demand))
    for _ in range(5):
        model.run(launcher, 17)
    assert asked == [(SHAPE, 17)]


def test_beside_the_cpu_decode_is_one_walk_and_prefill_is_mixed(launcher_on, team, monkeypatch, capsys):
    model, launcher = Model(), launcher_on(1, 2.7, cpu_per_row=0.2)
    for rows in (1, 2, 131, 1):
        model.run(launcher, rows)
    assert model.run(launcher, 131) == [(128, 128)] * LAYERS
    assert "[route] 131 row(s) of attn_qkv run as emulate/128 + cpu" in capsys.readouterr().err.splitlines()
    described = json.loads(json.dumps(launcher.describe()))
    assert described["backend"] == "emulate+cpu"
    assert described["shapes"][0]["last_plan"] == {"rows": 131, "plan": "emulate/128 + cpu", "npu_share": 128 / 131}
    assert {"route": "emulate/128", "rows": 128, "ms": pytest.approx(2.7)} in described["shapes"][0]["costs"]
    walks, run = [], team.run
    monkeypatch.setattr(team, "run", lambda *arguments: walks.append(arguments) or run(*arguments))
    before = launcher.counts["cpu"]
    assert model.run(launcher, 1) == []
    assert (len(walks), launcher.counts["cpu"] - before) == (1, LAYERS)


def test_beside_the_cpu_experts_and_weights_without_room_stay_right(launcher_on):
    model, launcher = Model(experts=3), launcher_on(1, 2.7, cpu_per_row=0.2, room=LAYERS + 1)
    launched = [model.run(launcher, rows, [rows, 2, rows]) for rows in (1, 100, 100, 100)]
    assert launched[-1] == [(128, 100)] * (LAYERS + 1)
    assert launcher.router.costs(SHAPE).cost(CPU, 100) == pytest.approx(20)


def test_beside_the_cpu_a_broken_device_is_dropped_and_said_so_once(launcher_on, capsys):
    model, launcher = Model(), launcher_on(1, 2.7, cpu_per_row=0.2, lifetime=15)
    launched = [model.run(launcher, 100) for _ in range(5)]
    assert launched[2] != [] == launched[4]
    assert capsys.readouterr().err.count("the CPU carries on: it broke") == 1
    assert launcher.describe()["backend"] == "cpu"


def test_alone_a_broken_device_is_an_error(launcher_on):
    with pytest.raises(LaunchError, match="it broke"):
        Model().run(launcher_on(1, 2.7, lifetime=2), 100)


def test_a_device_that_never_pays_keeps_no_weights(launcher_on):
    model, launcher = Model(), launcher_on(50, 90, cpu_per_row=0.01)
    probes = [launch for _ in range(5) for launch in model.run(launcher, 17)]
    assert probes
    assert not launcher.backend.held


def settled(model, launcher, rows, passes=8):
    """The device's share of the last of several passes."""
    for _ in range(passes):
        model.run(launcher, rows)
    return launcher.describe()["shapes"][0]["last_plan"]["npu_share"]


@pytest.mark.parametrize(("cpu_ms", "share"), [(4, 0.5), (12, 0.75), (4 / 3, 0.25), (400, 1), (0.04, 0)])
def test_the_share_is_the_one_at_which_both_sides_finish_together(launcher_on, cpu_ms, share):
    launcher = launcher_on(3, 4, cpu_per_row=cpu_ms / 128, share=None, upload_ms=12)
    assert settled(Model(), launcher, 128, passes=50) == share
    held = sorted(launcher.backend.held.values())[: LAYERS - 1]  # probes keep one matrix whole
    assert held == ([share * SHAPE.outputs] * (LAYERS - 1) if share else [])


@pytest.mark.parametrize(("wide", "share"), [(12, 0.25), (4 / 3, 0.75)])
def test_the_share_follows_a_change_in_the_devices_speed(launcher_on, capsys, wide, share):
    model, launcher = Model(), launcher_on(30, 4, cpu_per_row=4 / 128, share=None)
    assert settled(model, launcher, 128) == 0.5
    assert "[route] 128 row(s) of attn_qkv run as emulate/128-shared (50%)" in capsys.readouterr().err.splitlines()
    launcher.backend.prices[128] = wide
    assert settled(model, launcher, 128, passes=150) == share


def test_a_share_of_zero_never_divides_a_launch(launcher_on):
    launcher = launcher_on(3, 4, cpu_per_row=6 / 128, share=0)
    assert settled(Model(), launcher, 128) == 1
    assert not any("shared" in route for route in launcher.counts)


@pytest.mark.parametrize("cpu_per_row", [None, 0.001])
@pytest.mark.parametrize(("asked", "share"), [(0.01, 0.125), (0.3, 0.25), (0.5, 0.5), (0.99, 0.875)])
def test_a_forced_share_divides_every_launch_whatever_it_costs(launcher_on, cpu_per_row, asked, share):
    model, launcher = Model(experts=3), launcher_on(3, 4, cpu_per_row=cpu_per_row, share=asked)
    for rows in (1, 17, 140, 17, 140, 140):
        model.run(launcher, rows, [rows, 0, 1])
    assert set(launcher.counts) == {"emulate/16-shared", "emulate/128-shared"}
    assert launcher.describe()["shapes"][0]["last_plan"]["npu_share"] == share
    assert set(launcher.backend.held.values()) == ({share * SHAPE.outputs} if cpu_per_row else set())


def test_a_fault_in_the_devices_part_is_recomputed_on_the_cpu(launcher_on, capsys):
    model, launcher = Model(), launcher_on(3, 4, cpu_per_row=1, share=0.5, split=False, lifetime=LAYERS - 1)
    model.run(launcher, 128)
    assert launcher.counts == {"emulate/128-shared": LAYERS - 1, "cpu": 1}
    assert "it broke; the CPU did its part" in capsys.readouterr().err
    launcher.backend.lifetime = 100
    assert model.run(launcher, 128) == [(128, 128)] * LAYERS


def test_weights_with_no_room_to_grow_keep_the_share_that_they_have(launcher_on, monkeypatch):
    model, launcher = Model(), launcher_on(30, 4, cpu_per_row=4 / 128, share=None)
    settled(model, launcher, 128)
    monkeypatch.setattr(launcher.backend, "upload", lambda weights, outputs: False)
    launcher.backend.prices[128] = 4 / 3
    assert settled(model, launcher, 128, passes=150) == 0.75
    assert len(model.run(launcher, 128)) >= LAYERS


@pytest.mark.parametrize(("family", "weights"), [("llama", "int8"), ("qwen2", "int4"), ("granitemoe", "int8")])
def test_on_emulate_the_variable_divides_launches_and_changes_no_bit(load, monkeypatch, family, weights):
    ids = tiny.random_ids(140)
    expected = load(family, weights=weights).logits(ids)
    for share in ("0", "0.1", "0.5", "0.9"):
        monkeypatch.setenv("NPU_SHARE", share)
        with load(family, weights=weights, backend="emulate") as engine:
            assert engine.logits(ids).tobytes() == expected.tobytes()
            routes = engine.batcher.forward.lease.describe()["launches"]
        assert any("shared" in route for route in routes) == (share != "0")


@pytest.mark.parametrize("share", ["1", "-0.1", "half", "nan"])
def test_a_share_that_is_no_fraction_is_refused_by_name(load, monkeypatch, share):
    monkeypatch.setenv("NPU_SHARE", share)
    with pytest.raises(InputError, match="NPU_SHARE"):
        load(backend="emulate")
