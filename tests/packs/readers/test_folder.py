"""Folders as people have them load, or fail by name."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from npu_forward.errors import ModelError
from npu_forward.packs.readers.folder import read_folder
from npu_forward.runtime.importing.importer import import_model, open_pack
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.template import ChatTemplate
from npu_forward.runtime.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.packs import checksums, edit_json, error_from_recording, logits_of

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 269060552\n"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("qwen2"), tmp_path / "model")


@pytest.fixture(scope="module")
def expected(checkpoint):
    return checksums(checkpoint("qwen2"))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def save_as_windows_does(folder):
    for name in ("config.json", "tokenizer_config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=2)
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text(), "utf-8-sig", newline="\r\n")


def link_into_a_cache(folder):
    for index, path in enumerate(list(folder.iterdir())):
        path.rename(folder.parent / f"blob{index}")
        path.symlink_to(f"../blob{index}")


def add_stray_weights(folder):
    shard(folder)
    save_file({"layers.0.wq": np.zeros(3, np.float32)}, folder / "consolidated.safetensors")
    (folder / "pytorch_model.bin").write_bytes(b"never opened")


def keep_only_the_tied_head(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}))


def move_template(name, wrap):
    def move(folder):
        edit_json(folder / "tokenizer_config.json", chat_template=None)
        (folder / name).write_text(wrap(tiny.CHATML))

    return move


def list_template(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=[{"name": "default", "template": tiny.CHATML}])


@pytest.mark.parametrize(
    "change",
    [
        *(shard, save_as_windows_does, link_into_a_cache, add_stray_weights, keep_only_the_tied_head, list_template),
        move_template("chat_template.jinja", str),
        move_template("chat_template.json", lambda source: json.dumps({"chat_template": source})),
        lambda folder: folder.rename(folder.with_name("Mes modèles [v2] ü")),
    ],
)
def test_another_form_of_the_folder_gives_the_same_pack(folder, expected, change):
    assert checksums(change(folder) or folder) == expected


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_checkpoints_import_and_keep_their_embedding(folder, dtype):
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].astype(dtype) for name in tensors}))
    assert error_from_recording(logits_of(folder), "qwen2") < tiny.TOLERANCE
    stored = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    assert open_pack(folder).tensors["embedding"].tobytes() == stored.tobytes()


def test_a_head_of_its_own_is_used_though_the_config_says_tied(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": -tensors["model.embed_tokens.weight"]}))
    assert error_from_recording(-logits_of(folder), "qwen2") < tiny.TOLERANCE


def test_tokens_that_only_the_tokenizer_s_config_lists_are_added(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"259": {"content": "<tool>", "special": True}})
    tokenizer = Tokenizer(TextAssets(read_folder(folder).texts["tokenizer.json"]))
    assert tokenizer.encode("<tool><|im_end|>") == [259, 258]


def test_a_tool_template_is_used_when_there_are_tools(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("\n tools {{ tools | length }} \n")
    (folder / "chat_template.jinja").write_text("\nplain\n ")
    template = ChatTemplate(read_folder(folder).texts["chat_template.jinja"], {})
    assert (template.render({}), template.render({"tools": [{}]})) == ("\nplain\n ", "\n tools 1 ")


def test_a_checkpoint_without_a_tokenizer_runs_on_ids(folder):
    (folder / "tokenizer.json").unlink()
    assert error_from_recording(logits_of(folder), "qwen2") < tiny.TOLERANCE
    assert open_pack(folder).manifest.calibration is None


def with_tensor(name, change):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors.get(name))}))


def with_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def with_file(name, text):
    return lambda folder: (folder / name).write_text(text)


def with_one(value):
    return lambda tensor: np.where(tensor == tensor.max(), np.float32(value), tensor)


def only_an_adapter(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")


def lose_a_shard(folder):
    shard(folder)
    (folder / "part-1.safetensors").unlink()


def lose_a_blob(folder):
    link_into_a_cache(folder)
    (folder / "model.safetensors").resolve().unlink()


def truncate(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])


UP = "model.layers.1.mlp.up_proj.weight"
REFUSALS = {
    "'mamba' is not supported": with_config(model_type="mamba"),
    "quantised with awq": with_config(quantization_config={"quant_method": "awq", "bits": 4}),
    "quantised with gptq": with_config(quantization_config={"quant_method": "gptq", "bits": 4}),
    "quantised with mxfp4": with_config(quantization_config={"quant_method": "mxfp4"}),
    f"lacks the tensor {UP}": lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(UP)),
    "lacks the tensor lm_head.weight": with_config(tie_word_embeddings=False),
    "does not use: model.layers.1.": with_config(num_hidden_layers=1),
    "does not use: model.extra": with_tensor("model.extra", lambda _: np.zeros(2, np.float32)),
    f"{UP} has shape (72, 136)": with_tensor(UP, lambda tensor: tensor.T.copy()),
    f"{UP} is stored as I8": with_tensor(UP, lambda tensor: tensor.astype(np.int8)),
    f"{UP} holds NaN": with_tensor(UP, with_one(np.nan)),
    "model.embed_tokens.weight holds NaN or infinite": with_tensor("model.embed_tokens.weight", with_one(np.inf)),
    "activations overflow in layer 1": with_tensor("model.layers.1.post_attention_layernorm.weight", with_one(3e38)),
    "model.safetensors is a Git LFS pointer": with_file("model.safetensors", LFS_POINTER),
    "tokenizer.json is a Git LFS pointer": with_file("tokenizer.json", LFS_POINTER),
    "tokenizer.json is not valid": with_file("tokenizer.json", "{}"),
    "config.json: Expecting": with_file("config.json", "{"),
    "config.json does not hold a JSON object": with_file("config.json", "[]"),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "pickled weights are never loaded": lambda folder: (folder / "model.safetensors").rename(
        folder / "pytorch_model.bin"
    ),
    "LoRA adapter, not a model": only_an_adapter,
    "LoRA adapter beside its model": with_file("adapter_config.json", "{}"),
    "part-1.safetensors is missing": lose_a_shard,
    "link to a file that is gone": lose_a_blob,
    "download it again": truncate,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_imported_is_refused_by_name(folder, tmp_path, message):
    REFUSALS[message](folder)
    with pytest.raises(ModelError, match=re.escape(message)) as refusal:
        import_model(folder, output=tmp_path / "pack")
    assert "\n" not in str(refusal.value)
    assert not [path for path in tmp_path.glob("*pack*") if path.is_dir()]


def test_a_checkpoint_s_own_code_is_never_run(folder, expected):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    (folder / "custom.py").write_text("raise SystemExit")
    assert checksums(folder) == expected
