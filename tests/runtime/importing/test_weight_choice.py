"""What `--weights auto` chooses."""

import math

import pytest

from npu_forward.packs.format.manifest import read_manifest
from npu_forward.packs.readers.folder import read_folder
from npu_forward.packs.readers.gguf.reader import read_gguf
from npu_forward.runtime.importing import weight_choice
from npu_forward.runtime.importing.importer import import_model, open_pack
from tests.support import tiny
from tests.support.tiny_gguf import write_gguf

WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}


@pytest.fixture
def model(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model")


def test_a_new_model_becomes_int6_and_stays_so_beside_other_packs(model):
    assert open_pack(model).manifest.weights == "int6"
    import_model(model, "int8")
    assert open_pack(model).manifest.weights == "int6"


def test_the_most_accurate_pack_in_the_store_is_used_without_an_import(model, tmp_path):
    for weights in ("int4", "int8"):
        folder = import_model(model, weights)
        assert open_pack(model).folder == import_model(model) == folder
    assert read_manifest(import_model(model, output=tmp_path / "pack")).weights == "int6"


def test_only_an_int8_pack_is_of_format_1(model):
    assert [open_pack(model, weights).manifest.format_version for weights in ("int8", "int6")] == [1, 2]


@pytest.mark.parametrize(
    ("kind", "expected"), [("F16", "int6"), ("Q8_0", "int8"), ("Q5_0", "int6"), ("Q4_0", "int5"), ("MXFP4", "int5")]
)
def test_a_quantised_file_gets_no_fewer_bits_than_it_has(tmp_path, kind, expected):
    [path] = write_gguf(tmp_path / "tiny.gguf", kind=kind, **WHOLE_BLOCKS)
    assert weight_choice.type_for(read_gguf(path)) == expected


@pytest.mark.parametrize(("bits_of_memory", "expected"), [(8, "int6"), (7, "int5"), (5.5, "int4"), (1, "int4")])
def test_too_little_memory_steps_down_and_says_so(model, monkeypatch, capfd, bits_of_memory, expected):
    checkpoint = read_folder(model)
    parameters = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    monkeypatch.setattr(weight_choice, "available_bytes", lambda: parameters * bits_of_memory / 8)
    assert weight_choice.type_for(checkpoint) == expected
    assert (f"importing as {expected}" in capfd.readouterr().err) == (expected != "int6")


def test_speech_stays_int8_however_little_memory_there_is(speech_checkpoint, monkeypatch):
    monkeypatch.setattr(weight_choice, "available_bytes", lambda: 0)
    assert weight_choice.type_for(read_folder(speech_checkpoint)) == "int8"
