"""The table of decoder families, by `model_type`. A new family is one more entry in `ARCHITECTURES`.

An entry names fields of `DecoderConfig`, or keys that it derives them from. A key of config.json that is in neither
`COMMON` nor the entry is ignored, as transformers ignores it.
"""

from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    # Keys that are read from config.json, each with transformers' default for this family. None means no default.
    reads: Config
    # What is true of the family, whatever its config says.
    fixes: Config = field(default_factory=dict)
    # The `quant_method` that its checkpoints are published with, if the importer can undo it.
    quant_method: str | None = None


COMMON: Config = dict.fromkeys(
    [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "hidden_act",
        "rms_norm_eps",
        "tie_word_embeddings",
        "max_position_embeddings",
        "original_max_position_embeddings",
        "rope_theta",
        "rope_scaling",
        "rope_parameters",
        "partial_rotary_factor",
    ]
)

_QWEN: Config = {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_DENSE: Config = {**_QWEN, "max_window_layers": 28, "layer_types": None}
_GRANITE: Config = {
    "attention_bias": False,
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}

ARCHITECTURES = {
    "llama": Architecture(reads={"attention_bias": False, "mlp_bias": False}),
    "mistral": Architecture(
        reads={
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "sliding_window": 4096,
            "layer_types": None,
        }
    ),
    "qwen2": Architecture(reads=_QWEN_DENSE, fixes={"qkv_bias": True}),
    "qwen3": Architecture(reads={**_QWEN_DENSE, "head_dim": 128, "attention_bias": False}, fixes={"qk_norm": True}),
    "qwen3_moe": Architecture(
        reads={
            **_QWEN,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "num_experts": 128,
            "num_local_experts": None,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        fixes={"qk_norm": True},
    ),
    "phi3": Architecture(
        reads={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
        fixes={"partial_rotary": True, "rope_aliases": {"su": "longrope", "yarn": "longrope"}},
    ),
    "gemma3_text": Architecture(
        reads={
            "vocab_size": 262_208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131_072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "layer_types": None,
            "hidden_activation": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
            "attention_bias": False,
            # These are read so that a config which sets them is refused.
            "final_logit_softcapping": None,
            "attn_logit_softcapping": None,
            "use_bidirectional_attention": None,
        },
        fixes={
            "qk_norm": True,
            "branch_norms": True,
            "norm_offset": 1,
            "scales_embedding": True,
            "hidden_act": None,  # `hidden_activation` counts in its place
        },
    ),
    "granite": Architecture(reads={**_GRANITE, "mlp_bias": False}),
    "granitemoe": Architecture(reads={**_GRANITE, "num_local_experts": 8, "num_experts_per_tok": 2}),
    "gpt_oss": Architecture(
        reads={
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
            "sliding_window": 128,
            "layer_types": None,
            "attention_bias": True,
            "rope_theta": 150_000,
        },
        fixes={
            "sinks": True,
            "mlp_bias": True,
            "sliding_window_pattern": 2,
            "hidden_act": "silu",
            "up_offset": 1,
            "interleaves_gate_up": True,
            "transposes_experts": True,
            "default_rope": {
                "rope_type": "yarn",
                "factor": 32,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
        quant_method="mxfp4",
    ),
}
