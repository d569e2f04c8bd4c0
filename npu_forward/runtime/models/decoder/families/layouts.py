"""Undoes the ways in which checkpoints name, fuse and stack tensors, leaving one plain tensor per linear layer."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.packs.readers.source_tensor import SourceTensor, from_mxfp4
from npu_forward.runtime.models.decoder.families.config import DecoderConfig

_Named = Iterator[tuple[str, SourceTensor]]
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")  # Gemma 3 runs on text alone
_RENAMED = {
    r"^language_model\.": "",
    r"^model\.language_model\.": "model.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.router\.(layer\.)?": ".mlp.gate.",
    r"\.mlp\.input_linear\.": ".mlp.experts.gate_up_proj.",
    r"\.mlp\.output_linear\.": ".mlp.experts.down_proj.",
    r"_proj_bias$": "_proj.bias",
    r"_proj$": "_proj.weight",
}
_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj\.(?:weight|bias))")


def plain(checkpoint: Checkpoint, decoder: DecoderConfig) -> Checkpoint:
    # GPT-OSS interleaves its gate and up rows, and keeps float experts as (inputs, outputs).
    is_gpt_oss = checkpoint.config.get("model_type") == "gpt_oss"
    transposed = functools.lru_cache(maxsize=1)(lambda matrix: matrix.read(0, matrix.shape[0]).T)
    tensors: dict[str, SourceTensor] = {}
    for name, tensor in _renamed(checkpoint.tensors):
        is_transposed = is_gpt_oss and tensor.label.endswith("_proj") and len(tensor.shape) == 3
        for layer, matrix in _unstacked(name, tensor):
            upright = _read_through(transposed, matrix) if is_transposed else matrix
            tensors |= dict(_unfused(layer, upright, decoder, interleaved=is_gpt_oss))
    if decoder.tie_word_embeddings and "lm_head.weight" in tensors:  # a file may keep either one of a tied pair
        tensors.setdefault("model.embed_tokens.weight", tensors.pop("lm_head.weight"))
    return replace(checkpoint, tensors=tensors)


def _read_through(transposed: Callable[[SourceTensor], NDArray[Any]], matrix: SourceTensor) -> SourceTensor:
    return replace(matrix, shape=matrix.shape[::-1], read=lambda first, end: transposed(matrix)[first:end])


def _renamed(tensors: dict[str, SourceTensor]) -> _Named:
    for name, tensor in tensors.items():
        stem, _, part = name.rpartition("_")
        if stem.endswith("_proj") and {f"{stem}_blocks", f"{stem}_scales"} <= tensors.keys() and part != "bias":
            if part == "scales":
                continue
            name, tensor = stem, from_mxfp4(tensor, tensors[f"{stem}_scales"])
        if not _VISION.match(name):
            for pattern, replacement in _RENAMED.items():
                name = re.sub(pattern, replacement, name)
            yield name, tensor


def _unstacked(name: str, tensor: SourceTensor) -> _Named:
    if (match := _STACKED.fullmatch(name)) and len(tensor.shape) > 1 and all(tensor.shape):
        yield from ((f"{match[1]}.{expert}.{match[2]}", tensor[expert]) for expert in range(tensor.shape[0]))
    else:
        yield name, tensor


def _unfused(name: str, tensor: SourceTensor, decoder: DecoderConfig, interleaved: bool) -> _Named:
    rows = tensor.shape[0] if tensor.shape else 0
    if ".qkv_proj." in name:
        fused, sizes = "qkv", decoder.qkv_sizes
    elif ".gate_up_proj." in name:
        fused, sizes = "gate_up", {"gate": rows // 2, "up": rows // 2}
    else:
        yield name, tensor
        return
    if rows != sum(sizes.values()):
        raise ModelError(f"{tensor.label} has {rows} rows, where the model's config implies {sum(sizes.values())}")
    first = 0
    for part, size in sizes.items():
        yield (
            name.replace(f".{fused}_proj.", f".{part}_proj."),
            tensor.rows(first, size, len(sizes) if interleaved else 1),
        )
        first += 1 if interleaved else size
