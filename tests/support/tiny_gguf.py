"""The tiny checkpoints as GGUF files, laid out as llama.cpp's converter does it."""

import gguf
import numpy as np

from npu_forward.runtime.models.decoder.families import describe
from tests.support import tiny

_ARCHITECTURES = {"llama3": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "gpt_oss": "gpt-oss"}
_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}


def _tensors(config, architecture):
    decoder, tensors = describe(config), tiny.seeded_tensors(config)
    if architecture == "phi3":
        tensors = tiny.as_published(tensors, config)
    if decoder.num_experts:
        tiny.fuse(tensors, [f".experts.{expert}." for expert in range(decoder.num_experts)], ".experts.", np.stack)
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, decoder.num_hidden_layers)
    for name, tensor in tensors.items():
        if architecture in ("llama", "granite", "granitemoe") and (".q_proj" in name or ".k_proj" in name):
            tensor = (
                tensor.reshape(-1, 2, decoder.head_dim // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
            )
        name = names.get_name(name + ".weight" * name.endswith("sinks"), try_suffixes=(".weight", ".bias"))
        yield name, tensor + np.float32(decoder.norm_offset * ("norm" in name))


def write_gguf(path, family="llama", *, kind="F32", split=0, keys=(), extra=(), **config_changes):
    """The files written. `split` is the most tensors in one. `keys` and `extra` are more keys and tensors."""
    config, architecture = tiny.CONFIGS[family] | config_changes, _ARCHITECTURES.get(family, family)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    vocabulary = tiny.byte_tokenizer().compile().get_vocab()
    values = {f"{architecture}.{key}": config[name] for key, name in _KEYS.items() if name in config} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 3,
        "tokenizer.ggml.eos_token_id": 256,
        "tokenizer.chat_template": tiny.CHATML,
    }
    for key, value in (values | {key.format(architecture): value for key, value in dict(keys).items()}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in [*_tensors(config, architecture), *dict(extra).items()]:
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)
