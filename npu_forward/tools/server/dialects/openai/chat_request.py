"""The body of a chat completion request."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from npu_forward.errors import bad_field
from npu_forward.runtime.generation.chat.messages import ChatMessage, ChatSettings, LimitedSchema
from npu_forward.runtime.generation.request import Conversation, Request, Schema
from npu_forward.tools.server.dialects.openai.fields import Fields, SamplingFields
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.http.json_text import Json
from npu_forward.tools.server.options import MAX_MESSAGES, MAX_TOP_LOGPROBS

_ANY_OBJECT: Schema = {"type": "object"}


class OpenAiMessage(ChatMessage, Fields):
    unsupported = {"audio": (), "function_call": (), "images": ([],)}  # noqa: RUF012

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
    if (schema := _other_schema(fields)) is not None:
        ours["response_format"] = fields.get("response_format") or {"type": "json_schema", "schema": schema}
    effort, switch = fields.get("reasoning_effort"), fields.get("enable_thinking", fields.get("think"))
    if effort is None and isinstance(fields.get("reasoning"), dict):
        effort, switch = fields["reasoning"].get("effort"), fields["reasoning"].get("enabled", switch)
    if effort is None:
        effort = ("medium" if switch else "none") if isinstance(switch, bool) else switch
    ours["reasoning_effort"] = None if effort in ("", "auto", "default") else effort
    return ours


def _other_schema(fields: Json) -> Any:
    schema = fields.get("json_schema", fields.get("guided_json"))
    if structured := fields.get("structured_outputs"):
        if not isinstance(structured, dict) or not (structured.get("json") or structured.get("json_object")):
            message = "structured_outputs is supported only with json or json_object"
            raise RequestError(400, message, "unsupported_parameter", "structured_outputs")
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

    def as_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "it needs logprobs to be true")
        named, variables = self.response_format.json_schema, self.chat_template_kwargs
        wishes = self.wishes(self.response_format.content_schema, is_strict=bool(named and named.strict))
        if not (self.add_generation_prompt or self.continue_final_message):
            variables = variables | {"add_generation_prompt": False}
        messages = [message.for_template() for message in self.messages]
        conversation = Conversation(messages, wishes, self.reasoning_effort, variables, self.continue_final_message)
        logprobs = self.top_logprobs if self.logprobs else None
        return Request([conversation], self.options(), self.n, logprobs, is_streamed=self.stream)
