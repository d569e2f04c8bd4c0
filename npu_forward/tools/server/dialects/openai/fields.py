"""The request fields that chat and text completions share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from npu_forward.runtime.generation.chat.messages import Shaped
from npu_forward.runtime.options import GenerationOptions
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.http.json_text import Json
from npu_forward.tools.server.options import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS

Unsupported = Mapping[str, tuple[Any, ...]]  # each field, with the values at which it would change nothing
EMPTY: tuple[Any, ...] = (None, "", [], {})  # which leave any field unset

_UNSUPPORTED: Unsupported = {
    # OpenAI's
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": (),
    "web_search_options": (),
    # Other servers', which their clients send
    "add_special_tokens": (True,),
    "allowed_token_ids": (),
    "bad_words": (),
    "chat_template": (),
    "documents": (),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "lora": (),
    "mirostat": (0,),
    "skip_special_tokens": (True,),
    "tfs_z": (0, 1),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "truncate_prompt_tokens": (0,),
    "typical_p": (0, 1),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}


# Other servers' names for our fields, in order of precedence.
_OTHER_NAMES = {
    "max_tokens": (
        "max_completion_tokens",
        "max_tokens",
        "n_predict",
        "num_predict",
        "max_new_tokens",
        "max_output_tokens",
    ),
    "min_tokens": ("min_tokens", "min_new_tokens"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty", "rep_pen"),
    "seed": ("seed", "random_seed"),
    "stop": ("stop", "stop_sequences"),
}
# The values that llama.cpp, Ollama and vLLM read as "not set".
_UNSET: dict[str, tuple[Any, ...]] = {
    "max_tokens": (-1, -2),
    "min_tokens": (-1,),
    "repetition_penalty": (0,),
    "seed": (-1, 0xFFFFFFFF),
    "top_logprobs": (-1,),
}


class Fields(Shaped):
    """Unknown fields are ignored, but for those that would change the answer."""

    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name in cls.unsupported.keys() & fields.keys():
            if fields[name] not in (*EMPTY, *cls.unsupported[name]):
                raise RequestError(400, f"{name} is not supported by this server", "unsupported_parameter", name)
        return fields


def _first_set(fields: Json, name: str) -> Any:
    """The value of the first of this field's names that has one."""
    for each in _OTHER_NAMES.get(name, [name]):
        if each in fields and fields[each] not in _UNSET.get(name, ()):
            return fields[each]
    return None


def in_our_terms(fields: Json) -> Json:
    """The fields under our names, without those that their values leave unset."""
    given = {name: value for name, value in fields.items() if value not in EMPTY or name in ("prompt", "messages")}
    ours = dict(given)
    for name in _OTHER_NAMES.keys() | _UNSET.keys():
        ours[name] = _first_set(given, name)
    if isinstance(ours.get("top_k"), int):
        ours["top_k"] = max(ours["top_k"], 0)
    if ours.get("repeat_last_n") == 0:  # llama.cpp's and Ollama's way to turn the penalty off
        ours["repetition_penalty"] = None
    if ours.get("best_of") not in (None, 0, 1, ours.get("n")):
        raise RequestError(400, "best_of is not supported by this server", "unsupported_parameter", "best_of")
    return ours


class StreamOptions(Fields):
    include_usage: bool = False


def _as_stops(stop: Any) -> Any:
    """An empty string stops nothing."""
    if isinstance(stop, list):
        return [each for each in stop if each not in ("", None)]
    return [stop] if isinstance(stop, str) else stop


def _as_biases(biases: Any) -> Any:
    """llama.cpp also takes a list of pairs, in which false bans the token."""
    if not isinstance(biases, list):
        return biases
    if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], int) for pair in biases):
        raise ValueError("a list must hold pairs of a token id and its bias")
    return {token: -100 if bias is False else bias for token, bias in biases}


type _Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
type _Biases = Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1 << 18)]


class SamplingFields(Fields):
    unsupported = _UNSUPPORTED

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int = Field(default=0, ge=0)
    temperature: float = Field(default=1, ge=0)
    top_p: float = Field(default=1, ge=0, le=1)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: Annotated[_Biases, BeforeValidator(_as_biases)] = Field(default={})
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[_Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_stops)] = Field(default=[])
    stop_token_ids: list[int] = Field(default=[], max_length=MAX_STOPS, fail_fast=True)
    ignore_eos: bool = False
    top_k: int = Field(default=0, ge=0)
    min_p: float = Field(default=0, ge=0, le=1)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)

    def options(self) -> GenerationOptions:
        return GenerationOptions.of(**{name: getattr(self, name) for name in GenerationOptions.model_fields})
