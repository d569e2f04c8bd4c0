import os

import pytest

from npu_forward import ModelError
from npu_forward.packs.format.manifest import read_manifest
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.importing.importer import import_model, open_pack
from tests.support import tiny
from tests.support.packs import edit_json


@pytest.fixture
def calibrated(tmp_path):
    """A checkpoint, and its pack in the store, which was calibrated on a user's text."""
    (tmp_path / "text.txt").write_text("Otters hold hands while they sleep. " * 20)
    folder = tiny.write_checkpoint(tmp_path / "model")
    return folder, import_model(folder, calibration=tmp_path / "text.txt")


@pytest.mark.parametrize("has_provenance", [True, False])
def test_a_touched_checkpoint_keeps_its_pack(calibrated, capsys, has_provenance):
    folder, pack = calibrated
    before = read_manifest(pack)
    if not has_provenance:
        (pack / "provenance.json").unlink()
    os.utime(folder / "model.safetensors", (1, 1))
    assert open_pack(folder).manifest == before
    assert ("may have changed" in capsys.readouterr().err) != has_provenance


def test_unchanged_content_is_read_only_once(calibrated, monkeypatch):
    folder, pack = calibrated
    os.utime(folder / "config.json", (1, 1))
    open_pack(folder)
    monkeypatch.setattr("npu_forward.runtime.importing.importer.digest_of_files", None)
    assert open_pack(folder).folder == pack


def test_changed_content_never_loses_the_calibration_in_silence(calibrated, capsys):
    folder, pack = calibrated
    before = read_manifest(pack)
    edit_json(folder / "config.json", rope_theta=500.0)
    with pytest.raises(ModelError, match=f"--calibration FILE.*{pack.name}"):
        open_pack(folder)
    assert open_pack(pack.name).manifest == before
    assert read_manifest(import_model(folder)).config["rope_theta"] == 500
    assert "calibrated on a text of yours" in capsys.readouterr().err


def test_an_edited_config_fails_verification(calibrated):
    _, pack = calibrated
    edit_json(pack / "manifest.json", kernel_families=[{"rows": 32, "physical_rows": 32}])
    Pack(pack).verify()
    edit_json(pack / "manifest.json", config=read_manifest(pack).config | {"rope_theta": 5.0})
    with pytest.raises(ModelError, match="changed since the import"):
        Pack(pack).verify()
