"""A GGUF file's keys, as the config.json that they came from."""

import math
from typing import Any

from npu_forward.errors import ModelError

_MODEL_TYPES = {
    "llama": "llama",  # Mistral too
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "phi3": "phi3",
    "gemma3": "gemma3_text",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "gpt-oss": "gpt_oss",
}
_CONFIG_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_ROPE_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.attn_factor": "attn_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_OTHER_KEYS = [  # read where they are needed, or implied by the tensors' shapes
    "attention.sliding_window",
    "attention.value_length",
    "attention.causal",
    "rope.dimension_count",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "vocab_size",
]
_KNOWN_KEYS = {*_CONFIG_KEYS, *_ROPE_KEYS, *_OTHER_KEYS}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_GEMMA_27B_LAYERS = 62


def config_of(
    fields: dict[str, Any], shapes: dict[str, tuple[int, ...]], factors: dict[str, list[float]]
) -> dict[str, Any]:
    """`shapes` are those of the file's tensors, and `factors` the values of its `ROPE_TENSORS`."""
    architecture = fields.get("general.architecture")
    if fields.get("general.type") == "adapter":
        raise ModelError("the GGUF file holds a LoRA adapter, not a model; merge it into its base model first")
    if not isinstance(architecture, str) or architecture not in _MODEL_TYPES:
        raise ModelError(
            f"the GGUF architecture {architecture!r} is not supported; these are: {', '.join(_MODEL_TYPES)}"
        )
    own = {key.partition(".")[2]: value for key, value in fields.items() if key.startswith(f"{architecture}.")}
    for key, value in own.items():
        if value and key not in _KNOWN_KEYS:
            raise ModelError(f"the GGUF key {architecture}.{key} is not supported")
    if own.get("attention.causal") is False:
        raise ModelError("the GGUF file holds an embedding model, which cannot generate text")
    config = {name: own[key] for key, name in _CONFIG_KEYS.items() if key in own}
    sizes = [own.get("embedding_length"), own.get("attention.head_count")]
    sizes += [own.get(key, 1) for key in ("attention.key_length", "rope.dimension_count")]
    if not all(isinstance(size, int) and size > 0 for size in sizes) or not shapes.get("token_embd.weight"):
        raise ModelError("the GGUF file lacks token_embd.weight, or a positive size for its width or its heads")
    head_dim = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"] or 1)
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config |= {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "attention_bias": "blk.0.attn_output.bias" in shapes,
        "mlp_bias": "blk.0.ffn_down.bias" in shapes,
        "sliding_window": own.get("attention.sliding_window"),
        "partial_rotary_factor": own.get("rope.dimension_count", head_dim) / head_dim,
        "rope_scaling": _rope_scaling(architecture, own, factors),
        "norm_topk_prob": True,
    }
    if architecture == "gemma3":
        # Only the 27B model scales its queries differently. The file does not say so; llama.cpp goes by the depth too.
        is_27b = config.get("num_hidden_layers") == _GEMMA_27B_LAYERS
        config["query_pre_attn_scalar"] = config["hidden_size"] / config["num_attention_heads"] if is_27b else head_dim
    if isinstance(pattern := config.get("sliding_window_pattern"), list):
        del config["sliding_window_pattern"]
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return config


def _rope_scaling(architecture: str, own: dict[str, Any], factors: dict[str, list[float]]) -> dict[str, Any]:
    rope = {name: own[key] for key, name in _ROPE_KEYS.items() if key in own}
    divisors, short, long = map(factors.get, ROPE_TENSORS)
    # llama.cpp multiplies the cosines and sines by attn_factor. With YaRN, that comes on top of YaRN's own factor.
    magnitude = rope.pop("attn_factor", None)
    if divisors:  # Llama 3's scaling has one for each frequency, which is longrope with both sets alike
        return {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "attention_factor": magnitude or 1,
        }
    if short or long:
        return rope | {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": magnitude,
        }
    rope_type = rope.setdefault("rope_type", "linear" if rope.get("factor") else "none")
    if magnitude and rope_type == "yarn":
        rope["attention_factor"] = magnitude * (1 + 0.1 * math.log(max(rope.get("factor", 1), 1)))
    elif magnitude not in (None, 1):
        raise ModelError(f"the GGUF key {architecture}.rope.scaling.attn_factor needs YaRN or LongRoPE")
    if rope_type == "none":
        return {"rope_type": "default"}
    if architecture == "gpt-oss":  # older files leave it out
        rope.setdefault("truncate", False)
    return rope
