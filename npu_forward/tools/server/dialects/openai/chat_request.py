"""The body of a chat completion request."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_core import from_json, to_json

from npu_forward.runtime.generation.chat.turn import Schema, Tool, Wishes
from npu_forward.tools.server.dialects.openai.fields import Fields, SamplingFields
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.options import MAX_MESSAGES, MAX_SCHEMA_BYTES, MAX_TOOLS, MAX_TOP_LOGPROBS


def _within_limit(schema: Schema) -> Schema:
    if (size := len(to_json(schema))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return schema


def _part_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "refusal"):
        raise ValueError(f"a content part of type {kind!r} is not supported; the model reads only text")
    if not isinstance(text := part.get(kind), str):
        raise ValueError(f"a content part of type {kind} needs its {kind}")
    return text


def _joined(content: Any) -> Any:
    return "".join(map(_part_text, content)) if isinstance(content, list) else content


def _decoded(arguments: Any) -> Any:
    return from_json(arguments or "{}", allow_inf_nan=False) if isinstance(arguments, str) else arguments


LimitedSchema = Annotated[Schema, AfterValidator(_within_limit)]


class CalledFunction(Fields):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_decoded)] = Field(default={})


class PastCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Fields):
    unsupported = {"audio": (), "function_call": ()}  # noqa: RUF012

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined)] = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "ChatMessage":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        content = self.content or self.refusal or ""
        return self.model_dump(exclude_none=True, exclude={"refusal"}) | {"role": role, "content": content}


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: LimitedSchema | None = None
    strict: bool | None = None


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool] = Field(min_length=1, max_length=MAX_TOOLS)


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: Any) -> Any:
        return {"type": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _is_whole(self) -> "ToolChoice":
        if self.type in ("function", "allowed_tools") and not getattr(self, self.type):
            raise ValueError(f"{self.type} is missing")
        return self


class NamedSchema(Fields):
    definition: LimitedSchema = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    inline: LimitedSchema | None = Field(default=None, alias="schema")  # where llama.cpp's clients put it

    @property
    def content_schema(self) -> Schema | None:
        schema = self.json_schema.definition if self.json_schema else self.inline
        if schema is None and self.type == "json_schema":
            raise RequestError(400, "response_format: json_schema is missing", field="response_format")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class ChatRequest(SamplingFields):
    unsupported = {**SamplingFields.unsupported, "echo": (False,)}  # noqa: RUF012

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def wishes(self) -> Wishes:
        functions = [tool.function for tool in self.tools]
        tools = {each.name: Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions}
        if len(tools) < len(functions):
            raise RequestError(400, "tools: two of them have the same name", field="tools")

        def chosen(function: Function) -> Tool:
            if function.name not in tools:
                raise RequestError(400, f"tool_choice: {function.name} is not among the tools", field="tool_choice")
            return tools[function.name]

        choice, schema = self.tool_choice, self.response_format.content_schema
        shown, mode = list(tools.values()), choice.type
        if mode == "none":
            return Wishes(schema=schema)
        if mode == "function" and choice.function:
            return Wishes(shown, [chosen(choice.function)], parallel=False)
        if mode == "allowed_tools" and choice.allowed_tools:
            shown, mode = [chosen(tool.function) for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
        if mode == "required" and not shown:
            raise RequestError(400, "tool_choice requires a call, but there are no tools", field="tool_choice")
        return Wishes(shown, shown if mode == "required" else [], self.parallel_tool_calls, schema)
