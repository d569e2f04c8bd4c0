"""A pack appears whole or not at all."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest

from npu_forward.errors import InputError, ModelError
from npu_forward.packs.format import writer
from npu_forward.packs.format.pack import Pack
from npu_forward.packs.store import Store
from npu_forward.runtime.importing.importer import import_model, open_pack

IMPORT = "import sys; from npu_forward.runtime.importing.importer import import_model; import_model(sys.argv[1])"
KILLED_AT_THIRD_FILE = """
import os, signal
calls = []
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL) if len(calls) == 2 else calls.append(0)
"""


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_FORWARD_HOME", str(tmp_path))
    return Store(tmp_path)


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def folders_in(store):
    return [path for path in store.folder.iterdir() if path.is_dir()]


def test_a_killed_import_leaves_no_pack_and_the_next_one_clears_up(store, model):
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THIRD_FILE + IMPORT, model], timeout=600)
    assert killed.returncode == -signal.SIGKILL
    assert (len(folders_in(store)), store.packs()) == (1, [])
    pack = open_pack(model)
    pack.verify()
    assert folders_in(store) == [pack.folder]


def test_a_full_disk_at_any_file_keeps_the_earlier_pack(store, model, monkeypatch):
    earlier = open_pack(model)
    (model / "generation_config.json").write_text("{}")
    for room in range(len(earlier.manifest.files) + 1):
        calls = itertools.count()

        def fsync(_descriptor, calls=calls, room=room):
            if next(calls) == room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(ModelError, match=r"cannot write the pack .*No space left"):
            import_model(model)
        assert folders_in(store) == [earlier.folder]
        assert Pack(earlier.folder).manifest == earlier.manifest


def test_two_importers_make_one_pack_once(store, model):
    place = import_model(model)
    shutil.rmtree(place)
    with writer.locked(place):  # so that both have begun before either can finish
        command = [sys.executable, "-c", IMPORT, model]
        importers = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
        for importer in importers:
            assert any("waiting for another import" in line for line in importer.stderr)
    logs = [importer.communicate(timeout=600)[1] for importer in importers]
    assert [importer.returncode for importer in importers] == [0, 0]
    assert sum("imported" in log for log in logs) == 1
    assert folders_in(store) == [place]
    Pack(place).verify()


def test_a_changed_source_is_imported_again_and_a_vanished_one_still_runs(store, model):
    first = open_pack(model)
    (first.folder / "npu").mkdir()
    (first.folder / "npu" / "kernel").write_text("built")
    (model / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert open_pack(model).manifest.generation_config == {"eos_token_id": 7}
    assert (first.folder / "npu" / "kernel").read_text() == "built"
    shutil.rmtree(model)
    assert open_pack(model).folder == first.folder


def test_a_folder_with_files_in_it_is_never_overwritten(model, tmp_path):
    with pytest.raises(InputError, match="not empty"):
        import_model(model, output=model)
    assert (model / "config.json").is_file()


def test_a_file_saved_into_the_output_folder_during_an_import_is_kept(model, tmp_path, monkeypatch):
    notes = tmp_path / "out" / "notes.txt"
    notes.parent.mkdir()
    monkeypatch.setattr(os, "fsync", lambda _: notes.write_text("mine"))
    with pytest.raises(ModelError, match="not empty"):
        import_model(model, output=notes.parent)
    assert list(notes.parent.iterdir()) == [notes]


def test_an_empty_output_folder_receives_the_pack(model, tmp_path):
    (tmp_path / "out").mkdir()
    Pack(import_model(model, output=tmp_path / "out")).verify()


def test_weights_in_many_shards_are_mapped_aligned_and_not_copied(store, model, monkeypatch):
    monkeypatch.setattr(writer, "_SHARD_BYTES", 20_000)
    pack = open_pack(model)
    assert len(pack.manifest.files) > 8
    panels = [tensor for name, tensor in pack.tensors.items() if name.endswith(".panels")]
    assert {(tensor.flags.owndata, tensor.flags.writeable, tensor.ctypes.data % 64) for tensor in panels} == {
        (False, False, 0)
    }
