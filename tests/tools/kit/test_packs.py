import json
import shutil

import pytest

from npu_forward.errors import ModelError
from npu_forward.runtime.importing.importer import import_model
from npu_forward.tools.kit import packs as kit_packs
from tests.support.commands import run_tool


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_FORWARD_HOME", str(tmp_path / "home"))


def test_import_prints_the_folder_that_was_asked_for(checkpoint, tmp_path):
    (tmp_path / "text").write_text("Some words to calibrate on. " * 20)
    done = run_tool(
        "kit", "import", checkpoint(), "-o", tmp_path / "out", "--weights", "int4", "--calibration", tmp_path / "text"
    )
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'out'}\n")
    assert not list(tmp_path.glob(".*"))
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert (manifest["weights"], manifest["calibration"]["tokens"]) == ("int4", 560)


def test_a_failure_is_one_line(tmp_path):
    done = run_tool("kit", "import", tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "has no config.json" in done.stderr


def test_list_inspect_and_remove_find_a_pack_by_any_of_its_names(checkpoint, capsys):
    pack = import_model(checkpoint())
    kit_packs.list_()
    assert capsys.readouterr().out.split("\t")[:2] == [pack.name, "int6"]
    for name in (pack, pack.name, checkpoint()):
        kit_packs.inspect(str(name))
        assert json.loads(capsys.readouterr().out)["folder"] == str(pack)
    other = import_model(checkpoint(), "int4")
    with pytest.raises(ModelError, match="has several packs"):
        kit_packs.remove(str(checkpoint()))
    kit_packs.remove(pack.name)
    assert (pack.exists(), other.exists(), (checkpoint() / "config.json").exists()) == (False, True, True)


def test_verify_finds_one_changed_bit_and_import_mends_it(checkpoint):
    pack = import_model(checkpoint())
    content = bytearray((pack / "weights-001.safetensors").read_bytes())
    content[-1000] ^= 1
    (pack / "weights-001.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match=r"weights-001.safetensors fails its checksum"):
        kit_packs.verify(pack.name)
    import_model(checkpoint())
    kit_packs.verify(pack.name)


def test_an_unreadable_pack_is_listed_and_can_be_removed(checkpoint, capsys):
    pack = import_model(checkpoint())
    (pack / "manifest.json").write_text("{")
    kit_packs.list_()
    assert capsys.readouterr().out.startswith(f"{pack.name}\tunreadable")
    kit_packs.remove(pack.name)
    assert not pack.exists()


def test_remove_deletes_nothing_outside_the_store(checkpoint, tmp_path):
    pack = import_model(checkpoint())
    outside = shutil.copytree(pack, tmp_path / "outside")
    (pack.parent / "link").symlink_to(outside)
    for name in (outside, "../../outside", "link", "..", ".", ""):
        with pytest.raises(ModelError, match=r"left alone|is not a pack"):
            kit_packs.remove(str(name))
    assert (outside / "manifest.json").exists() and (pack / "manifest.json").exists()
