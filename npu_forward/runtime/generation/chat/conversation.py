"""A conversation, with its tools, through the model's own template.

Messages have transformers' shape: a call is {"id", "type", "function": {"name", "arguments": a mapping}}.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from npu_forward.errors import InputError
from npu_forward.runtime.generation.chat.formats import HARMONY, call_format_of, reasoning_tags_of
from npu_forward.runtime.generation.chat.lark import write_grammar
from npu_forward.runtime.generation.chat.readers import ChannelReader, Reader, TagReader
from npu_forward.runtime.generation.chat.turn import NO_PARAMETERS, Layout, Tool, Wishes
from npu_forward.runtime.text.chat_encoder import ChatEncoder, Markup, Message
from npu_forward.runtime.text.tokenizer import Tokenizer

_PROBE = "probe1234"


def _short_id(call_id: str) -> str:
    return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


@dataclass(frozen=True)
class Turn:
    """An assistant turn that is ready to be generated."""

    tokenizer: Tokenizer
    prompt: list[int]
    layout: Layout
    wishes: Wishes

    @property
    def grammar(self) -> str | None:
        return write_grammar(self.tokenizer, self.layout, self.wishes) if self.wishes.needs_grammar else None

    def new_reader(self, stops: Sequence[str]) -> Reader:
        if self.layout.calls is HARMONY:
            return ChannelReader(self.tokenizer, stops)
        if self.layout.reasoning or self.wishes.tools:
            return TagReader(self.tokenizer, stops, self.layout, self.wishes)
        return Reader(self.tokenizer, stops)


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._encoder = ChatEncoder(tokenizer)
        self._source = tokenizer.assets.template or ""
        self._format = call_format_of(self._source)
        self._tags = reasoning_tags_of(self._source, tokenizer)
        self._shows = cache(self._try_template)

    def prepare(self, messages: Sequence[Message], wishes: Wishes, variables: Mapping[str, Any]) -> Turn:
        """`variables` go to the template."""
        if taken := {"messages", "tools"} & set(variables):
            raise InputError(f"chat_template_kwargs cannot set {min(taken)}")
        if wishes.tools:
            self._check_takes_tools()
        messages = [self._adapt(message, bool(wishes.tools)) for message in messages]
        if wishes.tools:
            messages, variables = self._with_tools(messages, wishes.tools, variables)
        prompt = self._encoder.encode(messages, variables)
        ending = self._tokenizer.decode(prompt[-16:], keep_special=True).rstrip()
        tags = None if self._tags and ending.endswith(self._tags.closing) else self._tags
        layout = Layout(self._format, tags, is_reasoning=bool(tags and ending.endswith(tags.opening)))
        return Turn(self._tokenizer, prompt, layout, wishes)

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """The template's own way to ask for this much reasoning."""
        if "reasoning_effort" in self._source:
            if self._format is HARMONY and effort not in ("low", "medium", "high"):
                raise InputError("reasoning_effort must be low, medium or high for this model")
            return {"reasoning_effort": effort}
        if "enable_thinking" in self._source:
            return {"enable_thinking": effort != "none"}
        if effort == "none" and not self._tags:
            return {}
        raise InputError("reasoning_effort is not supported: this model's chat template has no setting for it")

    def _check_takes_tools(self) -> None:
        if not self._shows("tool", True):
            raise InputError("this model's chat template has no place for tools; use a model that was trained on them")
        if not self._format:
            raise InputError("tools are not supported with this model: its template has an unknown format for calls")

    def _with_tools(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        functions = [  # several templates fail on a function that lacks one of these keys
            {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters or NO_PARAMETERS}
            for tool in tools
        ]
        if not (self._format and self._format.tools_in_system_message):
            described = [{"type": "function", "function": function} for function in functions]
            return list(messages), {**variables, "tools": described}
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": "You are a helpful assistant with some tools."}, *messages]
        return [{**messages[0], "tools": json.dumps(functions, ensure_ascii=False)}, *messages[1:]], dict(variables)

    def _adapt(self, given: Message, has_tools: bool) -> Message:
        message, style = dict(given), self._format
        calls = message.pop("tool_calls", None)
        if message["role"] == "tool" and not self._shows("result", has_tools):
            raise InputError("this model's chat template has no place for a tool's result")
        if style and style.short_ids:
            calls = [{**call, "id": _short_id(call["id"])} for call in calls or []]
            if "tool_call_id" in message:
                message["tool_call_id"] = _short_id(message["tool_call_id"])
        if style is HARMONY and message.get("reasoning_content") and not (calls and message.get("content")):
            message["thinking"] = message["reasoning_content"]
        if not calls:
            return message
        if not self._shows("call", has_tools):
            return message | {"content": self._calls_as_content(message.get("content") or "", calls)}
        if style and not style.parallel and len(calls) > 1:
            raise InputError("this model's chat template takes one tool call in each assistant message")
        return message | {"tool_calls": calls}

    def _calls_as_content(self, content: str, calls: Sequence[Mapping[str, Any]]) -> Markup:
        """For a template that would drop an earlier turn's calls: what the model itself wrote for them."""
        disguise, style = self._encoder.disguise, self._format
        functions = [call["function"] for call in calls]
        opening, closing, padding = (style.opening, style.closing, style.padding) if style else ("", "", "")
        bodies = functions if style and style.body == "object" else [functions]
        texts = (disguise(json.dumps(body, ensure_ascii=False)) for body in bodies)
        return Markup(disguise(content) + padding.join(f"{opening}{padding}{text}{padding}{closing}" for text in texts))

    def _try_template(self, probed: Literal["tool", "call", "result"], has_tools: bool) -> bool:
        """Whether this part of a conversation reaches the prompt. Some models change template when given tools."""
        tool, call, result = (_PROBE if probed == part else "f" for part in ("tool", "call", "result"))
        past = {"id": "123456789", "type": "function", "function": {"name": call, "arguments": {}}}
        messages: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [past]},
            {"role": "tool", "content": result, "tool_call_id": past["id"]},
        ]
        del messages[{"tool": 1, "call": 2, "result": 3}[probed] :]
        variables: dict[str, Any] = {}
        if has_tools:
            messages, variables = self._with_tools(messages, [Tool(tool)], {})
        try:
            return _PROBE in self._encoder.template.render(variables | {"messages": messages})
        except InputError:
            return False
