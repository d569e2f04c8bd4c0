import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from npu_forward.errors import ForwardError, ModelError
from npu_forward.kernels.backends.xdna.manifest import Limits, Tile, read_kernels
from npu_forward.kernels.backends.xdna.system import find_npu
from npu_forward.kernels.backends.xdna.toolchain import STOCK_DESIGN, Design
from npu_forward.runtime.options import DeviceOptions
from npu_forward.tools.kit import npu as npu_commands
from tests.rig.rig import TOOLCHAIN
from tests.support import tiny
from tests.support.commands import run_tool

without_npu = pytest.mark.skipif(find_npu() is not None, reason="this machine has an NPU")


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    """It shares two of its three padded shapes with the tiny Llama."""
    return tiny.write_checkpoint(tmp_path_factory.mktemp("wider"), vocab_size=600)


@pytest.fixture
def build(checkpoint, tmp_path, monkeypatch):
    """Builds into tmp_path/kernels with an empty cache, and returns the command lines that the toolchain got."""
    log, home = tmp_path / "log", tmp_path / "home"
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    monkeypatch.setattr(npu_commands, "read_settings", lambda: type("Settings", (), {"home": home}))

    def build_kernels(model=None, **options):
        log.write_text("")
        defaults = {"device": "npu2", "mlir_aie": TOOLCHAIN, "python": sys.executable, "output": tmp_path / "kernels"}
        npu_commands.kernels(model=str(model or checkpoint()), **defaults | options)
        return [re.sub(r"/\S*/", "OUT/", line) for line in log.read_text().splitlines()]

    return build_kernels


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("device", "flag", "columns", "shapes"),
    [("npu2", "npu2", 8, [(128, 512), (256, 512)]), ("npu1", "npu", 4, [(128, 256), (128, 512), (256, 256)])],
)
def test_the_toolchain_gets_exactly_these_command_lines(build, tmp_path, device, flag, columns, shapes):
    assert build(device=device) == [
        f"--dev {flag} -M {rows} -K {inputs} -N {outputs} -m {tile_rows} -k {tile_inputs} -n 64 --n-aie-cols {columns}"
        " --b-col-maj 1 --dtype_in i8 --dtype_out i32 --xclbin-path OUT/design.xclbin --insts-path OUT/stream.bin"
        for rows, tile_rows, tile_inputs in [(64, 16, 128), (128, 32, 128), (256, 64, 64)]
        for inputs, outputs in shapes
    ]
    assert [(each.rows, each.physical_rows) for each in read_kernels(tmp_path / "kernels").families] == [
        (16, 64),
        (128, 128),
        (256, 256),
    ]


def test_shapes_are_built_once_and_a_folder_serves_several_models(build, wider, tmp_path):
    build()
    assert [line.split()[7] for line in build(wider)] == ["1024"] * 3
    assert build() == build(output=tmp_path / "other") == []
    assert read_kernels(tmp_path / "kernels").serves(128, 640)
    assert not read_kernels(tmp_path / "other").serves(128, 640)


def test_a_failed_build_leaves_the_old_kernels_intact(build, wider, tmp_path, monkeypatch):
    build()
    before = contents(tmp_path / "kernels")
    monkeypatch.setenv("STAND_IN_FAILS", "1024")
    with pytest.raises(ForwardError, match=r"did not build 64x128x1024 \(the compiler crashed\); see .*\.log"):
        build(wider)
    assert contents(tmp_path / "kernels") == before
    monkeypatch.delenv("STAND_IN_FAILS")
    assert len(build(wider)) == 3


def test_a_true_narrow_design_drops_in_and_replaces_only_kernels(build, tmp_path):
    build()
    (tmp_path / "kernels/notes.txt").touch()
    design = tmp_path / "narrow.py"
    design.write_text((TOOLCHAIN / STOCK_DESIGN).read_text().replace("CORE_ROWS = 4", "CORE_ROWS = 1"))
    assert " -M 16 -K 128 -N 2048 -m 16 " in build(narrow_design=design)[0]
    kernels = read_kernels(tmp_path / "kernels")
    assert [family.physical_rows for family in kernels.families] == [16, 128, 256]
    assert set(contents(tmp_path / "kernels")) == {"kernels.json", "notes.txt", *(file.name for file in kernels.files)}


@pytest.mark.parametrize(
    ("script", "options", "words"),
    [
        (None, {}, "does not exist"),
        ("import aie", {}, "No module named 'aie'.*--python"),
        ("print('usage: -M -K -N')", {}, "update mlir-aie"),
        ("print('--dynamic')", {}, "did not build"),
        ("", {"python": "no-such-python"}, "cannot run no-such-python"),
        ("", {"mlir_aie": None}, "--mlir-aie"),
    ],
)
def test_an_unusable_toolchain_is_named(build, tmp_path, script, options, words):
    if script is not None:
        (tmp_path / STOCK_DESIGN).parent.mkdir(parents=True)
        (tmp_path / STOCK_DESIGN).write_text(script)
    with pytest.raises(ForwardError, match=words):
        build(**{"mlir_aie": tmp_path} | options)
    assert not (tmp_path / "kernels").exists()


@pytest.mark.parametrize(
    ("good", "bad", "words"),
    [
        (
            "ACTIVATIONS, WEIGHTS, SUMS = 0, 1, 2",
            "ACTIVATIONS, WEIGHTS, SUMS = 1, 0, 2",
            "reads 65536 bytes of buffer 0",
        ),
        ("ACTIVATIONS, WEIGHTS, SUMS = 0, 1, 2", "ACTIVATIONS, WEIGHTS, SUMS = 0, 2, 1", "writes .* of buffer 1"),
        ("(block * block_rows * N + column * n) * 4", "(block * block_rows * N + column * n) * 4 + 4", "writes 131076"),
    ],
)
def test_a_stream_that_would_use_its_buffers_wrongly_is_refused(build, tmp_path, good, bad, words):
    (tmp_path / STOCK_DESIGN).parent.mkdir(parents=True)
    (tmp_path / STOCK_DESIGN).write_text((TOOLCHAIN / STOCK_DESIGN).read_text().replace(good, bad))
    with pytest.raises(ForwardError, match=f"{words}.*, but a launch reads 8192 bytes of buffer 0"):
        build(mlir_aie=tmp_path)
    assert not (tmp_path / "kernels").exists()


def test_streams_in_an_unknown_form_are_built_with_a_warning(build, tmp_path, capsys):
    build()
    assert "could not be read" not in capsys.readouterr().err
    (tmp_path / STOCK_DESIGN).parent.mkdir(parents=True)
    (tmp_path / STOCK_DESIGN).write_text((TOOLCHAIN / STOCK_DESIGN).read_text().replace("0x06030100", "0x06030001"))
    build(mlir_aie=tmp_path)
    assert "6 stream(s) could not be read" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["npu1", "npu2"])
def test_the_largest_tiles_keep_to_the_designs_limits_and_the_next_larger_do_not(tmp_path, device):
    design, limits = Design.open(TOOLCHAIN / STOCK_DESIGN, sys.executable), Limits(input_step=128, output_step=256)
    for rows in (64, 128, 256):
        design.build(tmp_path, device, rows, Tile(limits.max_inputs, limits.max_outputs))
    too_large, words = (Tile(128, 16640), "repeat") if device == "npu1" else (Tile(8320, 1024), "stride")
    with pytest.raises(ForwardError, match=words):
        design.build(tmp_path, device, 256, too_large)


def test_damaged_kernels_are_refused(build, tmp_path):
    build()
    folder = tmp_path / "kernels"
    manifest, stream = folder / "kernels.json", next(folder.glob("*.bin"))
    for path, good, bad, words in [
        (stream, b"\x80", b"\x81", "fails its checksum"),
        (manifest, b'"16-rows', b'"../16-rows', "xclbin.name"),
        (manifest, b'"physical_rows": 64', b'"physical_rows": 8', "less than rows"),
        (manifest, b'"physical_rows": 64', b'"physical_rows": 128', "more physical_rows"),
        (manifest, b'"format_version": 1', b'"format_version": 2', "format_version"),
        (manifest, b"16-rows", b"17-rows", "cannot read"),
    ]:
        original = path.read_bytes()
        path.write_bytes(original.replace(good, bad))
        with pytest.raises(ModelError, match=words):
            read_kernels(folder)
        path.write_bytes(original)


def test_costs_shows_each_route_and_the_plan(checkpoint, tmp_path, capsys):
    plot, options = tmp_path / "costs.svg", DeviceOptions(backend="emulate")
    npu_commands.costs(model=str(checkpoint("granitemoe")), plot=plot, as_json=True, loading=options)
    shapes = json.loads(capsys.readouterr().out)["shapes"]
    for shape in shapes:
        narrow, wide = shape["routes"]["emulate/16"], shape["routes"]["emulate/128"]
        assert narrow[16] == 2 * narrow[15] > 0
        assert wide[128] == 2 * wide[0] > 0
        assert shape["plans"][16] == ("emulate/16" if narrow[16] < 0.9 * wide[16] else "emulate/128")
    assert len(ElementTree.parse(plot).findall(".//{*}polyline")) == 3 * len(shapes) > 0
    npu_commands.costs(model=str(checkpoint()), loading=DeviceOptions(backend="cpu"))
    assert re.search(r"^  plan +1 to 256 rows: cpu$", capsys.readouterr().out, re.MULTILINE)


def test_costs_shows_a_forced_share(checkpoint, monkeypatch, capsys):
    monkeypatch.setenv("NPU_SHARE", "0.5")
    npu_commands.costs(model=str(checkpoint()), loading=DeviceOptions(backend="emulate"))
    shown = capsys.readouterr().out
    assert "emulate/128-shared" in shown
    assert re.search(r"NPU's share( +50%){8}", shown)


def test_a_plot_must_be_an_svg(checkpoint):
    with pytest.raises(ForwardError, match=r"ends in \.svg"):
        npu_commands.costs(model=str(checkpoint()), plot=Path("costs.png"))


@without_npu
def test_without_an_npu_the_doctor_fails_and_says_why():
    done = run_tool("kit", "doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["npu_works"]) == (1, False)
    results = {check["check"]: check["result"] for check in report["checks"]}
    assert (results["device"], results["launch"], results["cpu"]) == ("failed", "skipped", "ok")


@without_npu
def test_without_an_npu_auto_runs_on_the_cpu_and_xdna_fails(load):
    described = load(backend="auto").batcher.forward.lease.describe()
    assert (described["backend"], described["status"]) == (
        "cpu",
        "running on the CPU: this machine has no Ryzen AI NPU",
    )
    with pytest.raises(ForwardError, match="no Ryzen AI NPU"):
        load(backend="xdna")
