"""A decoder's geometry and options, under Hugging Face's names."""

import math
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from npu_forward.kernels.attention.pages import MAX_GROUP, MAX_HEAD_SIZE
from npu_forward.runtime.models.decoder.families.rope import Rope
from npu_forward.runtime.options import MOST_TOKENS
from npu_forward.weight_formats import MAX_INPUTS

_Count = Annotated[int, Field(gt=0, le=4096)]
_Width = Annotated[int, Field(gt=0, le=MAX_INPUTS)]
_OVERRIDE_ROPE = ("original_max_position_embeddings", "head_dim")  # at the top of a config, these win


def _rope_parameters(config: dict[str, Any], kind: str) -> Any:
    """The fields of `Rope` for one kind of layer. A malformed value is returned as it is, for validation to name.

    Transformers 4 spreads them over the config. Transformers 5 keeps them together, at times in a dict for each kind.
    """
    given = config.get("rope_scaling") or config.get("rope_parameters") or config.get("default_rope", {})
    if not isinstance(given, dict):
        return given
    has_own_base = kind == "sliding_attention" and "rope_local_base_freq" in config  # as Gemma 3's local layers have
    is_by_kind = "full_attention" in given or "sliding_attention" in given
    if is_by_kind:
        given = given.get(kind) or {}
    elif has_own_base:
        given = {}  # such layers are never stretched
    if not isinstance(given, dict):
        return given

    length = config.get("max_position_embeddings", 2048)
    defaults = {
        "rope_theta": config["rope_local_base_freq"] if has_own_base else config.get("rope_theta", 10_000),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        "original_max_position_embeddings": length,
    }
    stated = {key: value for key, value in given.items() if value is not None}
    overrides: dict[str, Any] = {key: config[key] for key in _OVERRIDE_ROPE if key in config}
    overrides["max_position_embeddings"] = length
    rope_type = given.get("rope_type") or given.get("type") or "default"
    overrides["rope_type"] = config.get("rope_aliases", {}).get(str(rope_type), rope_type)
    return defaults | stated | overrides


class DecoderConfig(BaseModel, frozen=True, allow_inf_nan=False):
    hidden_size: _Width
    intermediate_size: _Width
    num_hidden_layers: _Count
    num_attention_heads: _Count
    num_key_value_heads: _Count
    head_dim: Annotated[int, Field(gt=0, le=MAX_HEAD_SIZE)]
    vocab_size: Annotated[int, Field(gt=0, le=1 << 20)]
    max_position_embeddings: Annotated[int, Field(gt=0, le=MOST_TOKENS)] = 2048
    tie_word_embeddings: bool = False

    rms_norm_eps: PositiveFloat = 1e-6
    norm_offset: float = 0  # a norm's weight is this plus what the checkpoint holds
    branch_norms: bool = False  # whether a branch is normed again before it joins the residual stream
    scales_embedding: bool = False  # whether it is multiplied by the square root of `hidden_size`
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    rope_parameters: Rope
    sliding_rope_parameters: Rope
    partial_rotary: bool = False
    attention_bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    attention_multiplier: PositiveFloat | None = None
    query_pre_attn_scalar: PositiveFloat | None = None
    sliding_window: NonNegativeInt = 0
    use_sliding_window: bool = True
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    sliding_window_pattern: PositiveInt | None = None  # without `layer_types`: every nth layer has full attention
    max_window_layers: NonNegativeInt = 0  # without either: this many first layers have full attention

    hidden_act: Literal["silu", "swish", "gelu_pytorch_tanh", "gelu_new"] = Field(
        "silu", validation_alias=AliasChoices("hidden_act", "hidden_activation")
    )
    mlp_bias: bool = False
    swiglu_alpha: PositiveFloat = 1
    swiglu_limit: PositiveFloat = math.inf
    up_offset: float = 0  # added to the up projection before the gate multiplies it

    num_experts: int = Field(0, ge=0, le=4096, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: _Count = 1
    moe_intermediate_size: _Width | None = None
    norm_topk_prob: bool = True  # whether the chosen experts' weights add up to 1
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    # How the checkpoint stores its tensors.
    interleaves_gate_up: bool = False  # a fused projection's gate and up rows alternate
    transposes_experts: bool = False  # stacked float experts are (experts, inputs, outputs)

    # These change the maths, so any other value is refused.
    final_logit_softcapping: None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _derive(cls, config: dict[str, Any]) -> dict[str, Any]:
        with suppress(KeyError, TypeError, ValueError, ArithmeticError):  # then validation names the field
            width, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
            config = {"num_key_value_heads": heads, "head_dim": width // heads} | config
        return config | {
            "rope_parameters": _rope_parameters(config, "full_attention"),
            "sliding_rope_parameters": _rope_parameters(config, "sliding_attention"),
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.num_attention_heads > MAX_GROUP * self.num_key_value_heads:
            raise ValueError(f"num_attention_heads may be at most {MAX_GROUP} times num_key_value_heads")
        if self.num_attention_heads * self.head_dim > MAX_INPUTS:
            raise ValueError(f"num_attention_heads times head_dim may be at most {MAX_INPUTS}")
        if self.rope_parameters.partial_rotary_factor != 1 and not self.partial_rotary:
            raise ValueError("this architecture has no partial_rotary_factor")
        if len(self.layer_types) not in (0, self.num_hidden_layers):
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than the number of experts")
        return self

    @property
    def windows(self) -> list[int]:
        """Each layer's sliding window, or 0."""
        can_take_effect = self.sliding_window < self.rope_parameters.longest_context
        window = self.sliding_window if can_take_effect else 0
        return [window if self._slides(layer) else 0 for layer in range(self.num_hidden_layers)]

    def rope(self, layer: int) -> Rope:
        return self.sliding_rope_parameters if self._slides(layer) else self.rope_parameters

    def experts(self, layer: int) -> int:
        """How many the layer has, or 0 if it is dense."""
        is_routed = layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0
        return self.num_experts if is_routed else 0

    def inner_size(self, layer: int) -> int:
        """Of the layer's feed-forward network, or of each of its experts."""
        if self.experts(layer) and self.moe_intermediate_size:
            return self.moe_intermediate_size
        return self.intermediate_size

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.hidden_size) if self.scales_embedding else float(self.embedding_multiplier)

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or 1 / math.sqrt(self.query_pre_attn_scalar or self.head_dim)

    @property
    def qkv_sizes(self) -> dict[str, int]:
        keys = self.num_key_value_heads * self.head_dim
        return {"q": self.num_attention_heads * self.head_dim, "k": keys, "v": keys}

    def _slides(self, layer: int) -> bool:
        if not self.use_sliding_window:
            return False
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        if self.sliding_window_pattern:
            return (layer + 1) % self.sliding_window_pattern != 0
        return layer >= self.max_window_layers
