"""Every option, once: the Python API, the command lines and the server all take these."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from npu_forward.errors import validated
from npu_forward.weight_formats import WeightChoice

MEGABYTE = 1 << 20
MOST_TOKENS = 1 << 30
_MOST_MEGABYTES = 1 << 24
_MOST_SHIFT = 1e6  # of a logit; far more than decides any choice, and far less than overflows
_Shift = Annotated[float, Field(ge=-_MOST_SHIFT, le=_MOST_SHIFT)]


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def of(cls, **given: Any) -> Self:
        return validated(cls, given)


class DeviceOptions(Options):
    """For any model, text or speech."""

    backend: Literal["auto", "cpu", "emulate", "xdna"] = "auto"
    """Where launches run. `auto` routes over whatever works; `emulate` pays for padding as an NPU does."""
    kernels: Path | None = None
    """Folder of NPU kernels. Default: the pack's own."""
    weights: WeightChoice = "auto"
    """`auto` takes a pack that is in the store, or else as a rule imports as int6. A pack keeps its own type."""
    threads: int | None = Field(default=None, ge=1, le=256)
    """Default: the physical cores that the process may use."""


class LoadOptions(DeviceOptions):
    ctx_size: int | None = Field(default=None, ge=2, le=MOST_TOKENS)
    """Tokens of prompt plus answer. Default: the model's. Memory is taken as it is used."""
    kv: Literal["16bit", "u8", "i8", "u4"] = "16bit"
    """Format of the KV cache. The smaller ones change the answer slightly."""
    kv_keys: Literal["channel", "token"] | None = None
    """How a quantised cache groups its keys. Default: by channel, and by token for i8."""
    kv_group: int | None = Field(default=None, ge=0, le=MOST_TOKENS)
    """How many channels of a token share a range in a quantised cache. Default: 32. 0 is a whole head."""
    kv_budget: int | None = Field(default=None, ge=192, le=MOST_TOKENS)
    """Keep about this many tokens per sequence, evicting the least attended. Changes the answer."""
    sparse_prefill: float | None = Field(default=None, gt=0, le=1)
    """Attend only to the blocks that hold this share of the estimated attention. Changes the answer."""
    kv_pool_mb: float | None = Field(default=None, gt=0, le=_MOST_MEGABYTES)
    """Limit on the KV cache of all requests. Default: half of the available memory, for all models together."""
    prefix_cache_mb: float | None = Field(default=None, ge=0, le=_MOST_MEGABYTES)
    """How much of the pool may keep earlier prompts for reuse. Default: a quarter. 0 turns it off."""
    speculate: Literal["auto", "off"] = "auto"
    """Verify guessed tokens in a launch's spare rows. Never changes the output."""
    draft: str | Path | None = None
    """A small model with the same tokenizer, to guess with."""

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        if self.kv == "16bit" and (self.kv_keys or self.kv_group is not None):
            raise ValueError("kv_keys and kv_group are for a quantised cache; set kv to u8, i8 or u4")
        if self.kv == "i8" and self.kv_keys == "channel":
            raise ValueError("an i8 cache cannot group its keys by channel, as it has no zero point; use u8")
        return self

    @property
    def sparse_threshold(self) -> float | None:
        """None if prefill is dense, as it also is with a share of 1."""
        return None if self.sparse_prefill == 1 else self.sparse_prefill


def _as_list(stop: Any) -> Any:
    if stop is None:
        return []
    return [stop] if isinstance(stop, str) else stop


class GenerationOptions(Options):
    max_tokens: int | None = Field(default=None, ge=0)
    """At most this many new tokens. Default: until the turn or the context ends, or the answer only repeats itself."""
    ignore_eos: bool = False
    """Go on past end tokens."""
    temperature: float = Field(default=0, ge=0)
    """0 is greedy."""
    top_k: int = Field(default=0, ge=0)
    """Sample from the k likeliest tokens. 0 is off."""
    top_p: float = Field(default=1, ge=0, le=1)
    """Sample from the likeliest tokens that add up to this probability."""
    min_p: float = Field(default=0, ge=0, le=1)
    """Drop tokens less likely than this share of the likeliest."""
    repetition_penalty: float = Field(default=1, ge=1 / _MOST_SHIFT, le=_MOST_SHIFT)
    """Divides the logits of tokens in the prompt or the answer. 1 is off."""
    presence_penalty: _Shift = 0
    """Subtracted from the logits of tokens in the answer."""
    frequency_penalty: _Shift = 0
    """Subtracted once for each time that a token is in the answer."""
    logit_bias: dict[int, _Shift] = {}
    """Added to the logits of these token ids."""
    min_tokens: int = Field(default=0, ge=0)
    """No end token is drawn before this many."""
    stop_token_ids: list[int] = []
    """Further end tokens."""
    seed: int | None = Field(default=None, ge=-(2**127), lt=2**128)
    """Makes sampling repeatable."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = []
    """End the answer before this text."""
