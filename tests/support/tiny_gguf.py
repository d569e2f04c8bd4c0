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
# llama.cpp's names, spelled out so that they owe nothing to the reader: name in the file, name on the hub.
_OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
}
_OWN_LAYER_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gpt-oss": {"post_attention_norm": "post_attention_layernorm"},
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


def _names_in_file(architecture, layers):
    """For each module's name on the hub. A name that the `gguf` library does not give this architecture is left out."""
    names = {published: stored for stored, published in _OUTER_NAMES.items()}
    for layer in range(layers):
        for stored, published in (_LAYER_NAMES | _OWN_LAYER_NAMES.get(architecture, {})).items():
            names[f"model.layers.{layer}.{published}"] = f"blk.{layer}.{stored}"
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    library = gguf.get_tensor_name_map(known, layers)
    return {published: stored for published, stored in names.items() if library.get_name(stored) == stored}


def _tensors(config, architecture):
    decoder, tensors = describe(config), tiny.seeded_tensors(config)
    if architecture == "phi3":
        tensors = tiny.as_published(tensors, config)
    if decoder.num_experts:
        tiny.fuse(tensors, [f".experts.{expert}." for expert in range(decoder.num_experts)], ".experts.", np.stack)
    names = _names_in_file(architecture, decoder.num_hidden_layers)
    for name, tensor in tensors.items():
        if architecture in ("llama", "granite", "granitemoe") and (".q_proj" in name or ".k_proj" in name):
            halves = tensor.reshape(-1, 2, decoder.head_dim // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if "norm" in name:
            tensor = tensor + np.float32(decoder.norm_offset)
        module, part = (name, "weight") if name.endswith("sinks") else name.rsplit(".", 1)
        yield f"{names[module]}.{part}", tensor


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
