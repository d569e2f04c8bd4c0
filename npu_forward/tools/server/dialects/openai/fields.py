"""The request fields that chat and text completions share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from npu_forward.runtime.options import GenerationOptions
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.options import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS

Unsupported = Mapping[str, tuple[Any, ...]]  # each field, with the values at which it would change nothing

_UNSUPPORTED: Unsupported = {
    # OpenAI's
    "audio": (),
    "best_of": (1,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # Other servers', which their clients send
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "length_penalty": (1,),
    "lora": ([],),
    "min_tokens": (0,),
    "mirostat": (0,),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "tfs_z": (1,),
    "top_a": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}


class Fields(BaseModel):
    """Unknown fields are ignored, but for those that would change the answer."""

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name in cls.unsupported.keys() & fields.keys() if isinstance(fields, dict) else ():
            if fields[name] is not None and fields[name] not in cls.unsupported[name]:
                raise RequestError(400, f"{name} is not supported by this server", "unsupported_parameter", name)
        return fields


class StreamOptions(Fields):
    include_usage: bool | None = None


def _as_list(stop: Any) -> Any:
    return ([stop] if stop else []) if isinstance(stop, str) else stop


Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class SamplingFields(Fields):
    unsupported = _UNSUPPORTED

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(default=None, ge=0)
    temperature: float = Field(default=1, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, max_length=1 << 18)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_list)] = Field(default=[])
    ignore_eos: bool = False
    top_k: int = Field(default=0, ge=-1, lt=2**31)  # other servers turn it off with -1
    min_p: float = Field(default=0, ge=0, le=1)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)

    def options(self, **changes: Any) -> GenerationOptions:
        names = GenerationOptions.model_fields.keys() & SamplingFields.model_fields.keys()
        given = {name: getattr(self, name) for name in names}
        return GenerationOptions.of(**given | {"top_k": max(self.top_k, 0)} | changes)
