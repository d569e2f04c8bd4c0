"""The body of a chat completion request."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator
from pydantic_core import from_json

from npu_forward.errors import bad_field
from npu_forward.runtime.generation.chat.messages import ChatMessage, ChatSettings, LimitedSchema, ReasoningEffort
from npu_forward.runtime.generation.request import Conversation, GenerationRequest, Schema
from npu_forward.tools.server.dialects.openai.fields import Fields, SamplingFields
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.http.json_text import Json
from npu_forward.tools.server.options import MAX_MESSAGES, MAX_TOP_LOGPROBS

_ANY_OBJECT: Schema = {"type": "object"}
_OTHER_STRUCTURES = ("regex", "choice", "grammar", "structural_tag")  # that vLLM's structured_outputs can ask for
_SWITCH_WORDS = dict.fromkeys(("off", "false", "disable", "disabled"), "none")
_SWITCH_WORDS |= dict.fromkeys(("on", "true", "enable", "enabled"), "medium")


class OpenAiMessage(ChatMessage, Fields):
    unsupported = {"audio": (), "function_call": (), "images": ()}  # noqa: RUF012

    role: Literal["system", "developer", "user", "assistant", "tool"]

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ValueError(f"a {self.role} message needs content")
        return self


class NamedSchema(Fields):
    definition: LimitedSchema | None = Field(default=None, alias="schema")
    strict: bool = False


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    inline: LimitedSchema | None = Field(default=None, alias="schema")  # where llama.cpp's clients put it

    @property
    def content_schema(self) -> Schema | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and self.json_schema is None and self.inline is None:
            raise bad_field("response_format", "json_schema is missing")
        schema = self.json_schema.definition if self.json_schema else self.inline
        return _ANY_OBJECT if schema is None else schema


def with_other_servers_names(fields: Json) -> Json:
    """Their ways to ask for a schema or for reasoning, as OpenAI's."""
    ours = dict(fields)
    schema = _other_schema(fields)
    if schema is not None and fields.get("response_format") in (None, {"type": "text"}):
        ours["response_format"] = {"type": "json_schema", "schema": schema}
    reasoning = fields["reasoning"] if isinstance(fields.get("reasoning"), dict) else {}
    settings = [fields.get("reasoning_effort"), reasoning.get("effort"), reasoning.get("enabled")]
    settings += [fields.get("enable_thinking"), fields.get("think")]
    ours["reasoning_effort"] = next(filter(None, map(_as_effort, settings)), None)
    return ours


def _as_effort(setting: Any) -> str | None:
    """A word, a switch or a budget of tokens. Anything else, such as "auto", leaves it to the model."""
    if isinstance(setting, int) and setting >= 0:
        return "medium" if setting else "none"
    if not isinstance(setting, str):
        return None
    word = setting.lower()
    return word if word in get_args(ReasoningEffort.__value__) else _SWITCH_WORDS.get(word)


def _other_schema(fields: Json) -> Any:
    schema = fields.get("json_schema", fields.get("guided_json"))
    if (ollamas := fields.get("format")) == "json":
        schema = _ANY_OBJECT
    elif isinstance(ollamas, dict):
        schema = ollamas
    structured = fields.get("structured_outputs", {})
    if not isinstance(structured, dict) or any(structured.get(kind) for kind in _OTHER_STRUCTURES):
        message = "structured_outputs is supported only with json or json_object"
        raise RequestError(400, message, "unsupported_parameter", "structured_outputs")
    if structured.get("json") or structured.get("json_object"):
        schema = structured.get("json") or _ANY_OBJECT
    try:
        return from_json(schema) if isinstance(schema, str) else schema
    except ValueError as error:
        raise bad_field("json_schema", f"it is not valid JSON: {error}") from None


class ChatRequest(SamplingFields, ChatSettings):
    unsupported = {**SamplingFields.unsupported, "echo": (False,), "add_special_tokens": (False,)}  # noqa: RUF012

    messages: list[OpenAiMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat(type="text")
    continue_final_message: bool | None = None  # these two are vLLM's
    add_generation_prompt: bool = True

    def as_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "it needs logprobs to be true")
        named, variables = self.response_format.json_schema, self.chat_template_kwargs
        wishes = self.wishes(self.response_format.content_schema, is_strict=bool(named and named.strict))
        if not (self.add_generation_prompt or self.continue_final_message):
            variables = variables | {"add_generation_prompt": False}
        messages = [message.for_template() for message in self.messages]
        conversation = Conversation(messages, wishes, self.reasoning_effort, variables, self.continue_final_message)
        logprobs = self.top_logprobs if self.logprobs else None
        return GenerationRequest([conversation], self.options(), self.n, logprobs, is_streamed=self.stream)
