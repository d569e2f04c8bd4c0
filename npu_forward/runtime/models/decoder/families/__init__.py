"""Model families: each reads its config.json into the one `DecoderConfig` description that the forward pass follows."""

from typing import Any, NamedTuple

from pydantic import ValidationError

from npu_forward.errors import ModelError, first_problem
from npu_forward.runtime.models.decoder.families.config import DecoderConfig

Config = dict[str, Any]


class _Architecture(NamedTuple):
    reads: Config  # the keys that count beside `_COMMON`, with transformers' defaults; it ignores the others too
    fixes: Config = {}  # noqa: RUF012  (what the architecture is, whatever its config says)


_COMMON: Config = dict.fromkeys(
    [
        *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
        *("head_dim", "vocab_size", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings", "hidden_act"),
        *("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings", "partial_rotary_factor"),
    ]
)
_QWEN: Config = {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_DENSE = _QWEN | {"max_window_layers": 28, "layer_types": None}
_GRANITE: Config = {"attention_bias": False} | dict.fromkeys(
    ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0
)
_FAMILIES = {
    "llama": _Architecture({"attention_bias": False, "mlp_bias": False}),
    "mistral": _Architecture(
        {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096, "layer_types": None}
    ),
    "qwen2": _Architecture(_QWEN_DENSE, {"qkv_bias": True}),
    "qwen3": _Architecture(_QWEN_DENSE | {"head_dim": 128, "attention_bias": False}, {"qk_norm": True}),
    "qwen3_moe": _Architecture(
        _QWEN
        | {"num_key_value_heads": 4, "attention_bias": False, "num_experts": 128, "num_local_experts": None}
        | {"num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False}
        | {"decoder_sparse_step": 1, "mlp_only_layers": None},
        {"qk_norm": True},
    ),
    "phi3": _Architecture(
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
        | {"rms_norm_eps": 1e-5, "sliding_window": None},
        {"partial_rotary": True, "rope_aliases": {"su": "longrope", "yarn": "longrope"}},
    ),
    "gemma3_text": _Architecture(
        {"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
        | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
        | {"max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
        | {"sliding_window": 4096, "sliding_window_pattern": 6, "layer_types": None}
        | {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "attention_bias": False}
        | dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")),
        {"qk_norm": True, "branch_norms": True, "norm_offset": 1, "scales_embedding": True, "hidden_act": None},
    ),
    "granite": _Architecture(_GRANITE | {"mlp_bias": False}),
    "granitemoe": _Architecture(_GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 2}),
    "gpt_oss": _Architecture(
        {"num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5}
        | {"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
        | {"sliding_window": 128, "layer_types": None, "attention_bias": True, "rope_theta": 150_000},
        {"sinks": True, "mlp_bias": True, "sliding_window_pattern": 2, "hidden_act": "silu", "up_offset": 1}
        | {
            "default_rope": {
                "rope_type": "yarn",
                "factor": 32,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            }
        },
    ),
}


def _refuse_quantised(config: Config) -> None:
    given = config.get("quantization_config")
    method = given.get("quant_method", "an unnamed method") if isinstance(given, dict) else given
    if given and (method, config.get("model_type")) != ("mxfp4", "gpt_oss"):
        raise ModelError(
            f"the checkpoint is quantised with {method} (quantization_config), which is not supported;"
            " import the float checkpoint that it was made from, or a GGUF file"
        )


def describe(config: Config) -> DecoderConfig:
    _refuse_quantised(config)
    if config.get("model_type") == "gemma3" and isinstance(config.get("text_config"), dict):
        config = config["text_config"] | {"model_type": "gemma3_text"}
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ModelError(f"the architecture {model_type!r} is not supported; these are: {', '.join(_FAMILIES)}")
    family = _FAMILIES[model_type]
    values = {key: config.get(key, default) for key, default in (_COMMON | family.reads).items()} | family.fixes
    try:
        return DecoderConfig.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        given = error.errors()[0]["input"]
        named = f", not {given!r}" if isinstance(given, str | int | float) else ""
        raise ModelError(f"the model's config cannot be used: {first_problem(error)}{named}") from None
