"""Messages and tools in OpenAI's shape, which the Python API takes too."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import to_json

from npu_forward.errors import bad_field
from npu_forward.runtime.generation.request import Schema, Tool, Wishes
from npu_forward.runtime.text.json_reading import read_json

MAX_TOOLS = 128
MAX_CALLS = 1024  # in one message
MAX_SCHEMA_BYTES = 64 << 10

type ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Shaped(BaseModel):
    """A null field is a field that was not given."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


def _within_limit(schema: Schema) -> Schema:
    if (size := len(to_json(schema))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return schema


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        raise ValueError("a content part must be an object")
    text, kind = part.get("text", part.get("refusal")), part.get("type", "text")
    if isinstance(text, str):
        return text
    if kind in ("text", "refusal"):
        raise ValueError(f"a content part of type {kind} needs its {kind}")
    raise ValueError(f"a content part of type {kind!r} is not supported; the model reads only text")


def _is_past_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "redacted_thinking", "reasoning")


def _as_text(content: Any) -> Any:
    if isinstance(content, list):
        return "\n".join(_part_text(part) for part in content if not _is_past_reasoning(part))
    return content


def _as_object(arguments: Any) -> Any:
    """Clients send a call back as it was written, to tell the model of its mistake. Templates take only an object."""
    if isinstance(arguments, dict):
        return arguments
    if not isinstance(arguments, str):
        return {"invalid_arguments": arguments}
    try:
        decoded = read_json(arguments.strip().encode() or b"{}")
    except ValueError:
        decoded = None
    return decoded if isinstance(decoded, dict) else {"invalid_arguments": arguments}


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("a tool's name cannot hold line breaks or control characters")
    return name


type LimitedSchema = Annotated[Schema, AfterValidator(_within_limit)]


class CalledFunction(Shaped):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_as_object)] = Field(default={})


class PastCall(Shaped):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _in_full(cls, given: Any) -> Any:
        """transformers also takes a call that is only its function, and clients that join deltas lose the type."""
        if not isinstance(given, dict):
            return given
        return {"function": given} | given | {"type": given.get("type") or "function"}


class ChatMessage(Shaped):
    """Other fields go to the template as they are."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    role: str
    content: Annotated[str | None, BeforeValidator(_as_text)] = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = Field(default=None, max_length=MAX_CALLS, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_result_as_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("role") == "tool" and isinstance(given.get("content"), dict):
            return given | {"content": json.dumps(given["content"], ensure_ascii=False)}
        return given

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"refusal"})
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = self.content or self.refusal or ""
        if isinstance(message.get("reasoning"), str):  # as vLLM and Ollama call it
            message.setdefault("reasoning_content", message["reasoning"])
        return message


class Function(Shaped):
    name: Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_printable)]
    description: str | None = None
    parameters: LimitedSchema | None = None
    strict: bool = False


class FunctionTool(Shaped):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Shaped):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class ToolChoice(Shaped):
    type: Literal["none", "auto", "required", "any", "function", "allowed_tools"]  # "any" is Mistral's "required"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type in ("function", "allowed_tools") and not getattr(self, self.type):
            raise ValueError(f"{self.type} is missing")
        return self


def _from_word(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class ChatSettings(Shaped):
    """All that is asked of a chat's answer, apart from sampling and a schema."""

    tools: list[FunctionTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[ToolChoice | None, BeforeValidator(_from_word)] = None
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def wishes(self, schema: Schema | None, is_strict: bool) -> Wishes:
        functions = [tool.function for tool in self.tools]
        tools = {each.name: Tool(each.name, each.description, each.parameters, each.strict) for each in functions}
        if len(tools) < len(functions):
            raise bad_field("tools", "two of them have the same name")

        def chosen(function: Function) -> Tool:
            if function.name not in tools:
                raise bad_field("tool_choice", f"{function.name} is not among the tools")
            return tools[function.name]

        choice = self.tool_choice or ToolChoice(type="auto")
        shown, mode = list(tools.values()), choice.type
        if mode == "none":
            return Wishes(schema=schema, is_strict=is_strict)
        if mode == "function" and choice.function:
            return Wishes(shown, [chosen(choice.function)], parallel=False)
        if mode == "allowed_tools" and choice.allowed_tools:
            shown, mode = [chosen(tool.function) for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
        if mode == "auto":
            return Wishes(shown, [], self.parallel_tool_calls, schema, is_strict)
        if not shown:
            raise bad_field("tool_choice", "it requires a call, but there are no tools")
        return Wishes(shown, shown, self.parallel_tool_calls)
