"""A decoder's geometry and options, under Hugging Face's names, and the tensors that they imply."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from npu_forward.packs.recipe import ProjectionRecipe, Recipe, TableRecipe, VectorRecipe


class Decoder(BaseModel, frozen=True):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False
    # These change the maths, so any other value is refused.
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False
    quantization_config: None = None

    @model_validator(mode="before")
    @classmethod
    def _derive(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = {key: value for key, value in config.items() if value is not None}
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if (rope_type := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise ValueError(f"the rope type {rope_type!r} is not supported")
        if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
            raise ValueError("partial_rotary_factor is not supported")
        width, heads = config.get("hidden_size"), config.get("num_attention_heads")
        if isinstance(width, int) and isinstance(heads, int) and heads:
            config = {"num_key_value_heads": heads, "head_dim": width // heads} | config
        return config | {key: value for key, value in rope.items() if key == "rope_theta"}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        return self

    @property
    def windows(self) -> list[int]:
        """Each layer's sliding window, or 0."""
        return [0] * self.num_hidden_layers

    def frequencies(self, context: int) -> NDArray[np.float64]:
        return np.asarray(self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim))

    @property
    def ignored_tensors(self) -> list[str]:
        return ["rotary_emb.inv_freq", *(["lm_head.weight"] if self.tie_word_embeddings else [])]

    def recipes(self) -> list[Recipe]:
        width = self.hidden_size
        head = "model.embed_tokens" if self.tie_word_embeddings else "lm_head"
        return [
            TableRecipe("embedding", "model.embed_tokens.weight", self.vocab_size, width),
            *(recipe for layer in range(self.num_hidden_layers) for recipe in self._layer_recipes(layer)),
            VectorRecipe("final_norm", "model.norm.weight", width),
            ProjectionRecipe("head", width, {head: self.vocab_size}),
        ]

    def _layer_recipes(self, layer: int) -> list[Recipe]:
        ours, theirs = f"layers.{layer}", f"model.layers.{layer}"
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        qkv = {f"{theirs}.self_attn.{part}_proj": rows for part, rows in (("q", queries), ("k", keys), ("v", keys))}
        gate_up = {f"{theirs}.mlp.{part}_proj": inner for part in ("gate", "up")}
        return [
            VectorRecipe(f"{ours}.attn_norm", f"{theirs}.input_layernorm.weight", width),
            ProjectionRecipe(f"{ours}.attn_qkv", width, qkv, self.attention_bias or self.qkv_bias),
            ProjectionRecipe(f"{ours}.attn_out", queries, {f"{theirs}.self_attn.o_proj": width}, self.attention_bias),
            VectorRecipe(f"{ours}.ffn_norm", f"{theirs}.post_attention_layernorm.weight", width),
            ProjectionRecipe(f"{ours}.ffn_gate_up", width, gate_up, self.mlp_bias, aligned=True),
            ProjectionRecipe(f"{ours}.ffn_down", inner, {f"{theirs}.mlp.down_proj": width}, self.mlp_bias),
        ]
