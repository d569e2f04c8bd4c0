import json
import re
import shutil

import pytest
from safetensors.numpy import load_file

from npu_forward.errors import ModelError
from npu_forward.packs.format.manifest import FORMAT_VERSION
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.importing.importer import import_model
from tests.support import tiny
from tests.support.packs import edit_json, error_from_recording, logits_of

WEIGHTS = "weights-001.safetensors"
# A pack that each format's release wrote, with its family and the error that it had then. Never rewrite one.
KEPT = {
    1: [("format-1-int8", "qwen2", 0.035), ("format-1-int4", "granitemoe", 0.14)],
    2: [("format-2-int6", "qwen2", 0.075), ("format-2-int5", "granitemoe", 0.07)],
}


@pytest.fixture
def pack(checkpoint, tmp_path):
    return shutil.copytree(import_model(checkpoint()), tmp_path / "pack")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_packs_of_every_format_still_load_and_keep_their_accuracy(version):
    for name, family, bound in KEPT[version]:
        kept = Pack(tiny.RECORDED / name)
        kept.verify()
        assert kept.manifest.format_version == version
        assert error_from_recording(logits_of(kept.folder), family) < bound


def test_the_safetensors_library_reads_the_same_tensors(pack):
    tensors = Pack(pack).tensors
    read = {name: tensor for path in pack.glob("*.safetensors") for name, tensor in load_file(path).items()}
    assert {name: tensor.tobytes() for name, tensor in read.items()} == {
        name: tensor.tobytes() for name, tensor in tensors.items()
    }


def with_bytes(name, change):
    return lambda pack: (pack / name).write_bytes(change((pack / name).read_bytes()))


def with_manifest(**changes):
    return lambda pack: edit_json(pack / "manifest.json", **changes)


def with_config(**changes):
    return lambda pack: with_manifest(config=json.loads((pack / "manifest.json").read_text())["config"] | changes)(pack)


REFUSALS = {
    f"{WEIGHTS} is truncated": with_bytes(WEIGHTS, lambda content: content[:-1]),
    f"{WEIGHTS} is damaged": with_bytes(WEIGHTS, lambda content: bytes(64) + content[64:]),
    f"{WEIGHTS} is missing": lambda pack: (pack / WEIGHTS).unlink(),
    "upgrade npu-forward": with_manifest(format_version=FORMAT_VERSION + 1, added_later=True),
    "cannot read": with_bytes("manifest.json", lambda content: content[:100]),
    "tile_order": with_manifest(tile_order="n32-k8"),
    "should match pattern": with_manifest(files={"../outside": {"size": 0, "sha256": ""}}),
    "does not fit the model's config": with_config(intermediate_size=4096),
    "has no tensor layers.2.": with_config(num_hidden_layers=3),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_damaged_or_newer_pack_is_refused_by_name(pack, message):
    REFUSALS[message](pack)
    with pytest.raises(ModelError, match=re.escape(message)):
        logits_of(pack)
