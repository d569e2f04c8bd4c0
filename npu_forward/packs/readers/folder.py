"""Reads a Hugging Face checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from npu_forward.errors import ModelError
from npu_forward.packs.format.manifest import read_json
from npu_forward.packs.format.names import CHAT_TEMPLATE, TOKENIZER
from npu_forward.packs.format.tensor_file import DTYPES
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.packs.readers.source_tensor import SourceTensor, file_reader

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_VOCABULARY, _MERGES, _ADDED_TOKENS = "vocab.json", "merges.txt", "added_tokens.json"
TOKENIZER_PARTS = [_VOCABULARY, _MERGES, _ADDED_TOKENS]  # read only where there is no tokenizer.json
# Those files do not say how text is cut into words. That follows from the architecture.
_SPLITTINGS = {"whisper": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2", "qwen3_moe": "qwen2"}
DESCRIPTIONS = [  # the other small files that are read
    CONFIG,
    INDEX,
    ADAPTER,
    TOKENIZER,
    CHAT_TEMPLATE,
    _TOOL_TEMPLATE,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
]


def refuse_stand_in(path: Path) -> None:
    """Names the usual ways in which a file is there and its content is not."""
    if not path.is_file():
        fault = "is a link to a file that is gone" if path.is_symlink() else "is missing"
        raise ModelError(f"{path} {fault}; download it again")
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        if (folder / ADAPTER).is_file():
            raise ModelError(f"{folder} holds a LoRA adapter, not a model; merge it into its base model first")
        if gguf := min(folder.glob("*.gguf"), default=None):
            raise ModelError(f"{folder} has no {CONFIG}; to use a GGUF file in it, name the file, such as {gguf}")
        if not (folder / CONFIG).is_symlink():
            raise ModelError(f"{folder} is neither a checkpoint nor a pack: it has no {CONFIG}")
    return _json(folder / CONFIG)


def weight_names(folder: Path) -> list[str]:
    """The files that transformers would load. Other weight files in the folder are not the model's."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [WEIGHTS]
    shards = _json(folder / INDEX).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(isinstance(name, str) for name in shards.values())):
        raise ModelError(f"{folder / INDEX} has no weight_map from tensors to files")
    return sorted({Path(name).name for name in shards.values()})


def read_folder(folder: Path) -> Checkpoint:
    config = read_config(folder)
    names = weight_names(folder)
    if names == [WEIGHTS] and not _is_there(folder / WEIGHTS):
        raise ModelError(f"{folder} has no {WEIGHTS}; pickled weights are never loaded, as they can run code")
    if (folder / ADAPTER).is_file():
        raise ModelError(f"{folder} holds a LoRA adapter beside its model; merge the two, or move {ADAPTER} away")
    tensors = {name: tensor for file in names for name, tensor in _tensors(folder / file).items()}
    tokenizer_config = _json(folder / "tokenizer_config.json")
    entries = _json(folder / "special_tokens_map.json") | tokenizer_config
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in entries.items()}
    texts = {
        TOKENIZER: _tokenizer(folder, config, tokenizer_config),
        CHAT_TEMPLATE: _template(folder, tokenizer_config),
    }
    return Checkpoint(
        config,
        tensors,
        texts={name: text for name, text in texts.items() if text},
        special_tokens={key: text for key, text in tokens.items() if key.endswith("_token") and isinstance(text, str)},
        generation_config=_json(folder / "generation_config.json"),
    )


def _is_there(path: Path) -> bool:
    """A dangling link or a pointer in the file's place is an error."""
    if not (path.exists() or path.is_symlink()):
        return False
    refuse_stand_in(path)
    return True


def _json(path: Path) -> dict[str, Any]:
    return read_json(path) if _is_there(path) else {}


def _text(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig") if _is_there(path) else None
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start})") from None


def _tokenizer(folder: Path, config: dict[str, Any], tokenizer_config: dict[str, Any]) -> str | None:
    """With the added tokens that only tokenizer_config.json lists, as transformers adds them."""
    source = _text(folder / TOKENIZER) or _assembled_tokenizer(folder, config)
    try:
        tokenizer = json.loads(source or "")
        known = {token["id"] for token in tokenizer["added_tokens"]}
        listed = {int(index): token for index, token in tokenizer_config["added_tokens_decoder"].items()}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        missing = [flags | listed[index] | {"id": index} for index in sorted(listed.keys() - known)]
    except (ValueError, KeyError, TypeError, AttributeError):  # loading it says what is wrong, if anything is
        return source
    tokenizer["added_tokens"] += missing
    return json.dumps(tokenizer, ensure_ascii=False) if missing else source


def _assembled_tokenizer(folder: Path, config: dict[str, Any]) -> str | None:
    """A tokenizer.json from the separate files that older checkpoints have in its place."""
    splitting, merges = _SPLITTINGS.get(str(config.get("model_type"))), _text(folder / _MERGES)
    ids = _json(folder / _VOCABULARY)
    if not (splitting and merges and ids):
        return None
    from npu_forward.packs.readers.byte_level import assembled

    lines = [line for line in merges.splitlines() if line and not line.startswith("#version")]
    try:
        return assembled(ids, lines, _json(folder / _ADDED_TOKENS), splitting)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{_VOCABULARY} and {_MERGES} in {folder} do not make a tokenizer: {error}") from None


def either_template(default: str | None, tool_use: str | None) -> str | None:
    """One template that chooses as transformers does between a model's two."""
    if not (default and tool_use):
        return default or tool_use
    default, tool_use = (source.removesuffix("\n") for source in (default, tool_use))  # as Jinja does at the end
    return f"{{% if tools is not none +%}}{tool_use}{{%+ else +%}}{default}{{%+ endif %}}"


def _template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    if default := _text(folder / CHAT_TEMPLATE):
        return either_template(default, _text(folder / _TOOL_TEMPLATE))
    found = tokenizer_config.get("chat_template") or _json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(source, str | None) for source in named.values()):
        raise ModelError(f"the chat_template in {folder} is not text")
    return either_template(named.get("default"), named.get("tool_use"))


def _tensors(path: Path) -> dict[str, SourceTensor]:
    refuse_stand_in(path)
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:  # the library checks the header and the size
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
            start = file.tell()
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path} ({error}); download it again") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape, dtype = tuple(entry["shape"]), entry["dtype"]
        read = file_reader(path, start + entry["data_offsets"][0], DTYPES.get(dtype, "uint8"), shape)
        tensors[name] = SourceTensor(name, shape, dtype, read)
    return tensors
