"""The Python API's prompts and keywords, as a request."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard, override

import numpy as np
from pydantic import BaseModel, Field
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import ModelSchema

from npu_forward.errors import InputError, validated
from npu_forward.runtime.generation.chat.messages import ChatMessage, ChatSettings, LimitedSchema
from npu_forward.runtime.generation.request import Conversation, GenerationRequest, Prompt
from npu_forward.runtime.options import GenerationOptions
from npu_forward.runtime.text.chat_encoder import Message

type GivenPrompt = str | Sequence[int] | Sequence[Message]

_FOR_CHATS_ONLY = ("tools", "schema")


class _Keywords(ChatSettings):
    messages: list[ChatMessage] = Field(default=[], fail_fast=True)
    content_schema: LimitedSchema | None = Field(default=None, alias="schema")
    strict: bool = False


_CHAT_KEYWORDS = (*ChatSettings.model_fields, "schema", "strict")


class _ClosedModels(GenerateJsonSchema):
    """A pydantic model drops the keys that it does not know, so writing them would only waste time."""

    @override
    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        return {"additionalProperties": False} | described if "properties" in described else described


def is_model_class(schema: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(schema, type) and issubclass(schema, BaseModel)


def prompt_of(given: GivenPrompt, keywords: Mapping[str, Any]) -> Prompt:
    if not isinstance(given, str | list | tuple | range | np.ndarray):
        raise InputError(f"a prompt is text, token ids or chat messages, not {type(given).__name__}")
    if len(given) == 0:
        raise InputError("the prompt is empty")
    if isinstance(given[0], Mapping):
        return _conversation(given, keywords)
    for name in _FOR_CHATS_ONLY:
        if keywords.get(name) not in (None, []):
            raise InputError(f"{name} needs the chat template, so the prompt must be a list of messages")
    if isinstance(given, str):
        return given
    try:
        return [operator.index(token) for token in given]
    except TypeError:
        raise InputError("a list prompt holds token ids or chat messages; for several, use generate_batch") from None


def request_of(prompts: Sequence[GivenPrompt], keywords: Mapping[str, Any]) -> GenerationRequest:
    sampling = {name: value for name, value in keywords.items() if name not in (*_CHAT_KEYWORDS, "logprobs")}
    options, logprobs = GenerationOptions.of(**sampling), keywords.get("logprobs")
    if isinstance(logprobs, bool):
        logprobs = 0 if logprobs else None
    if logprobs is not None and not (isinstance(logprobs, int) and logprobs >= 0):
        raise InputError(f"logprobs is the number of alternatives for each token, 0 or more, not {logprobs!r}")
    return GenerationRequest([prompt_of(each, keywords) for each in prompts], options, logprobs=logprobs)


def _conversation(messages: Any, keywords: Mapping[str, Any]) -> Conversation:
    fields = {name: keywords.get(name) for name in _CHAT_KEYWORDS} | {"messages": messages}
    if is_model_class(schema := fields["schema"]):
        fields["schema"] = schema.model_json_schema(schema_generator=_ClosedModels)
    asked = validated(_Keywords, fields)
    wishes = asked.wishes(asked.content_schema, asked.strict)
    rendered = [message.for_template() for message in asked.messages]
    return Conversation(rendered, wishes, asked.reasoning_effort, asked.chat_template_kwargs)
