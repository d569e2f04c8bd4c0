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
    # A matrix is read a few rows at a time, so the last one that was transposed is kept.
    transposed = functools.lru_cache(maxsize=1)(_read_transposed)
    tensors: dict[str, SourceTensor] = {}
    for name, tensor in _renamed(checkpoint.tensors):
        is_stack_of_floats = tensor.label.endswith("_proj") and len(tensor.shape) == 3
        for layer, matrix in _unstacked(name, tensor):
            if decoder.transposes_experts and is_stack_of_floats:
                matrix = _read_through(transposed, matrix)
            tensors.update(_unfused(layer, matrix, decoder))
    if decoder.tie_word_embeddings and "lm_head.weight" in tensors:  # a file may keep either one of a tied pair
        tensors.setdefault("model.embed_tokens.weight", tensors.pop("lm_head.weight"))
    return replace(checkpoint, tensors=tensors)


def _read_transposed(matrix: SourceTensor) -> NDArray[Any]:
    return matrix.read(0, matrix.shape[0]).T


def _read_through(transposed: Callable[[SourceTensor], NDArray[Any]], matrix: SourceTensor) -> SourceTensor:
    return replace(matrix, shape=matrix.shape[::-1], read=lambda first, end: transposed(matrix)[first:end])


def _renamed(tensors: dict[str, SourceTensor]) -> _Named:
    """Under Llama's names, without a vision tower, and with each MXFP4 pair of blocks and scales as one tensor."""
    for name, tensor in tensors.items():
        stem, _, part = name.rpartition("_")
        is_mxfp4 = stem.endswith("_proj") and f"{stem}_blocks" in tensors and f"{stem}_scales" in tensors
        if is_mxfp4 and part == "scales":
            continue
        if is_mxfp4 and part != "bias":
            name, tensor = stem, from_mxfp4(tensor, tensors[f"{stem}_scales"])
        if _VISION.match(name):
            continue
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        yield name, tensor


def _unstacked(name: str, tensor: SourceTensor) -> _Named:
    """A tensor that holds all of a layer's experts becomes one for each."""
    match = _STACKED.fullmatch(name)
    if not match or len(tensor.shape) < 2 or 0 in tensor.shape:
        yield name, tensor
        return
    experts, projection = match.groups()
    for expert in range(tensor.shape[0]):
        yield f"{experts}.{expert}.{projection}", tensor[expert]


def _unfused(name: str, tensor: SourceTensor, decoder: DecoderConfig) -> _Named:
    """A tensor that holds Q, K and V, or gate and up, becomes one for each."""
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
    is_interleaved = fused == "gate_up" and decoder.interleaves_gate_up
    stride = len(sizes) if is_interleaved else 1
    first = 0
    for part, size in sizes.items():
        yield name.replace(f".{fused}_proj.", f".{part}_proj."), tensor.rows(first, size, stride)
        first += 1 if is_interleaved else size
