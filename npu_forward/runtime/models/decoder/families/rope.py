"""Rotary position embeddings: each pair's frequency under the ways of stretching a context."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveFloat, model_validator

from npu_forward.runtime.options import MOST_TOKENS

RopeType = Literal["default", "linear", "llama3", "yarn", "longrope"]
_REQUIRED = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}


class Rope(BaseModel, frozen=True, allow_inf_nan=False):
    """`rope_parameters` as transformers 5 names them, with the sizes that they refer to."""

    head_dim: int
    max_position_embeddings: int
    original_max_position_embeddings: Annotated[int, Field(gt=1, le=MOST_TOKENS)]
    rope_type: RopeType = "default"
    rope_theta: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    low_freq_factor: float = 0  # llama3
    high_freq_factor: float = 0
    beta_fast: PositiveFloat = 32  # yarn
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    mscale: float = 0
    mscale_all_dim: float = 0
    short_factor: tuple[PositiveFloat, ...] = ()  # longrope
    long_factor: tuple[PositiveFloat, ...] = ()
    mrope_section: None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in _REQUIRED.get(self.rope_type, ()):
            if not getattr(self, key):
                raise ValueError(f"the rope type {self.rope_type!r} needs {key}")
        if self.rope_type == "longrope" and {len(self.short_factor), len(self.long_factor)} != {self.pairs}:
            raise ValueError(f"short_factor and long_factor must each have {self.pairs} entries")
        if self.rope_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        if int(self.head_dim * self.partial_rotary_factor) % 2 or not self.pairs:
            raise ValueError("head_dim times partial_rotary_factor must be even")
        return self

    @property
    def pairs(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor) // 2

    @property
    def longest_context(self) -> int:
        """YaRN may reach past `max_position_embeddings`, which Qwen's instructions for adding it leave unchanged."""
        stretched = int(self.original_max_position_embeddings * self._stretch) if self.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, min(stretched, MOST_TOKENS))

    def frequencies(self, context: int) -> NDArray[np.float64]:
        """Radians per position.

        Transformers switches longrope's factors when a sequence passes the original length, which makes a token's
        logits depend on later tokens. Here the context size chooses, once.
        """
        plain: NDArray[np.float64] = self.rope_theta ** -(np.arange(self.pairs) / self.pairs)
        if self.rope_type == "longrope":
            is_long = context > self.original_max_position_embeddings
            return np.asarray(plain / (self.long_factor if is_long else self.short_factor))
        stretched = np.clip(self._stretched_share(plain), 0, 1)
        return np.asarray(plain * (1 - stretched + stretched / self._stretch))

    @property
    def magnitude(self) -> float:
        """Multiplies the cosines and the sines."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        logarithm = math.log(max(self._stretch, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + logarithm / math.log(self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * logarithm) / (1 + 0.1 * self.mscale_all_dim * logarithm)
        return 1 + 0.1 * logarithm

    @property
    def _stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    def _stretched_share(self, plain: NDArray[np.float64]) -> NDArray[np.float64] | float:
        """How far each pair's frequency moves from its plain value (0 or less) to its stretched one (1 or more).

        Pairs that turn often within the original length stay as they are, and those that turn seldom are stretched.
        """
        # A pair that moves by one radian per position makes this many turns within the original length.
        turns_per_radian = self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            return (self.high_freq_factor - plain * turns_per_radian) / (self.high_freq_factor - self.low_freq_factor)
        if self.rope_type == "yarn":
            # The share rises from the pair that makes `beta_fast` turns to the one that makes `beta_slow`.
            low = self.pairs * math.log(turns_per_radian / self.beta_fast, self.rope_theta)
            high = self.pairs * math.log(turns_per_radian / self.beta_slow, self.rope_theta)
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, 2 * self.pairs - 1)
            return (np.arange(self.pairs, dtype=np.float64) - low) / (high - low or 0.001)
        return 1.0 if self.rope_type == "linear" else 0.0
