"""Reads a GGUF file, or the parts of a split one, under Hugging Face's names and in its order of rows."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.packs.format.names import CHAT_TEMPLATE, TOKENIZER
from npu_forward.packs.format.tensor_file import DTYPES
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.packs.readers.folder import either_template, refuse_stand_in
from npu_forward.packs.readers.gguf.metadata import ROPE_TENSORS, config_of
from npu_forward.packs.readers.gguf.vocabulary import GgufVocabulary
from npu_forward.packs.readers.source_tensor import SourceTensor, file_reader
from npu_forward.packs.readers.sources import gguf_parts

_OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")},
}
_OWN_LAYER_NAMES = {"phi3": {"ffn_up": "mlp.gate_up_proj"}, "gemma3_text": {"ffn_norm": "pre_feedforward_layernorm"}}
# In these, llama.cpp's rope turns neighbouring channels together, so its converter reorders the rows of Q and K.
_PAIRS_NEIGHBOURS = ("llama", "granite", "granitemoe")
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


class _Reader(gguf.GGUFReader):
    """Slices a plain array and not an `np.memmap`, which reads a large vocabulary several times faster."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, np.asarray(value) if name == "data" else value)


def read_gguf(path: Path) -> Checkpoint:
    fields: dict[str, Any] = {}
    tensors: dict[str, SourceTensor] = {}
    for part in gguf_parts(path.name):
        part_fields, part_tensors = _read_part(path.with_name(part))
        fields, tensors = part_fields | fields, tensors | part_tensors
    if fields.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ModelError(f"{path} is one part of a split model; keep all parts together, under their original names")
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    factors = {name: tensors.pop(name).read(0, shapes[name][0]).tolist() for name in ROPE_TENSORS if name in tensors}
    config, vocabulary = config_of(fields, shapes, factors), GgufVocabulary(fields)
    template = either_template(fields.get("tokenizer.chat_template"), fields.get("tokenizer.chat_template.tool_use"))
    texts = {TOKENIZER: vocabulary.tokenizer_json() if vocabulary.tokens else None, CHAT_TEMPLATE: template}
    return Checkpoint(
        config,
        dict(_as_published(tensor, config) for tensor in tensors.values()),
        texts={name: text for name, text in texts.items() if text},
        special_tokens=vocabulary.special_tokens(),
        generation_config={"eos_token_id": vocabulary.end_ids()},
        quantised_bits=_quantised_bits(tensors),
    )


def _quantised_bits(tensors: dict[str, SourceTensor]) -> float | None:
    """The mean over the layers' quantised weights. A file keeps its embedding and head in a type of their own."""
    sizes, bits = [], []
    for name, tensor in tensors.items():
        if name.startswith("blk.") and tensor.quantised_bits:
            sizes.append(math.prod(tensor.shape))
            bits.append(tensor.quantised_bits)
    return float(np.average(bits, weights=sizes)) if sizes else None


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, SourceTensor]]:
    refuse_stand_in(path)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file; for any other checkpoint, give its folder")
    try:
        reader = _Reader(path)
        fields = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ModelError(f"{path} is truncated, damaged or too new ({error}); download it again") from None
    if reader.byte_order == "S":
        raise ModelError(f"{path} is big-endian, which is not supported")
    return fields, {tensor.name: _tensor(path, tensor) for tensor in reader.tensors}


def _tensor(path: Path, stored: gguf.ReaderTensor) -> SourceTensor:
    name, kind, shape = stored.name, stored.tensor_type, tuple(stored.shape.tolist()[::-1])
    if kind.name in DTYPES:
        return SourceTensor(name, shape, kind.name, file_reader(path, stored.data_offset, DTYPES[kind.name], shape))
    read_blocks = file_reader(path, stored.data_offset, np.uint8, stored.data.shape)

    def read(first: int, end: int) -> NDArray[Any]:
        try:
            with np.errstate(all="ignore"):  # what is not finite is refused by name later
                return np.asarray(gguf.dequantize(read_blocks(first, end), kind))
        except NotImplementedError:
            raise ModelError(f"{name} has the GGUF type {kind.name}, which is not supported") from None

    # A block's scale is a float16, so a table that is kept in floats needs no wider type.
    dtype = "F16" if len(shape) > 1 else kind.name
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return SourceTensor(name, shape, dtype, read, quantised_bits=8 * block_bytes / block_values)


def _as_published(tensor: SourceTensor, config: dict[str, Any]) -> tuple[str, SourceTensor]:
    """The tensor's name on the hub, and its values as they are there. An unknown name is kept, to be refused later."""
    family = config["model_type"]
    if not (match := _NAME.fullmatch(tensor.label)):
        return tensor.label, tensor
    layer, role, part = match.groups()
    if layer:
        layer_names = _LAYER_NAMES | _OWN_LAYER_NAMES.get(family, {})
        name = f"model.layers.{layer}.{layer_names.get(role, role)}"
    else:
        name = _OUTER_NAMES.get(role, role)
    if family in _PAIRS_NEIGHBOURS and role in ("attn_q", "attn_k"):
        tensor = _with_halves_apart(tensor, config["head_dim"])
    if family == "gemma3_text" and role.endswith("norm"):  # llama.cpp has added Gemma's 1 already
        read = tensor.read
        tensor = replace(tensor, read=lambda first, end: read(first, end) - 1)
    if role == "attn_sinks":  # a bare parameter on the hub, with no ".weight"
        return name, tensor
    return f"{name}.{part}", tensor


def _with_halves_apart(tensor: SourceTensor, head_dim: int) -> SourceTensor:
    """Within each head, rows 2i and 2i + 1 go back to i and i + head_dim / 2."""

    def read(first: int, end: int) -> NDArray[Any]:
        start = first // head_dim * head_dim
        heads = tensor.read(start, math.ceil(end / head_dim) * head_dim)
        apart = heads.reshape(-1, head_dim // 2, 2, *heads.shape[1:]).swapaxes(1, 2).reshape(heads.shape)
        return apart[first - start : end - start]

    return replace(tensor, read=read)
