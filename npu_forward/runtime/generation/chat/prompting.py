"""A conversation, with its tools, through the model's own template."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal

from npu_forward.errors import InputError, ModelError, bad_field
from npu_forward.runtime.generation.chat.formats import HARMONY, Layout, call_format_of, reasoning_tags_of
from npu_forward.runtime.generation.chat.turn import Turn
from npu_forward.runtime.generation.request import NO_PARAMETERS, Conversation, Tool
from npu_forward.runtime.text.chat_encoder import ChatEncoder, Markup, Message

_PROBE = "probe1234"
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
_HARMONY_EFFORTS |= dict.fromkeys(("high", "xhigh", "max"), "high")


def _with_ending(conversation: Conversation) -> tuple[Sequence[Message], bool]:
    """The messages to render, and whether the last of them goes on."""
    *earlier, last = conversation.messages
    is_assistant_text = last["role"] == "assistant" and not last.get("tool_calls")
    if conversation.continues and not is_assistant_text:
        raise bad_field("continue_final_message", "the last message must be the assistant's text")
    has_chosen_otherwise = conversation.continues is False or "add_generation_prompt" in conversation.variables
    if not is_assistant_text or has_chosen_otherwise:
        return conversation.messages, False
    if not last["content"]:  # some clients end with an empty turn, for the model to fill
        return earlier or conversation.messages, False
    return conversation.messages, True


def _short_id(call_id: str) -> str:
    return call_id if re.fullmatch("[a-zA-Z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]


class Chat:
    def __init__(self, encoder: ChatEncoder) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        try:
            self._source = encoder.template.source
        except ModelError as error:
            raise InputError(f"{error}; give it raw text (--raw, or /v1/completions)") from None
        self._format = call_format_of(self._source)
        self._tags = reasoning_tags_of(self._source, self._tokenizer)
        self._shows = cache(self._try_template)

    def prepare(self, conversation: Conversation) -> Turn:
        wishes, variables = conversation.wishes, self._variables(conversation)
        if wishes.tools:
            self._check_takes_tools()
        given, continues = _with_ending(conversation)
        messages = [self._adapt(message, bool(wishes.tools or variables.get("tools"))) for message in given]
        if wishes.tools:
            messages, variables = self._with_tools(messages, wishes.tools, variables)
        prompt = self._encoder.encode(messages, variables, continues)
        layout = self._layout_within(given[-1]["content"]) if continues else self._layout_after(prompt)
        return Turn(self._tokenizer, prompt, layout, wishes)

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        """A template that has no setting for the amount of reasoning is told nothing of it."""
        variables, effort = dict(conversation.variables), conversation.reasoning_effort
        if "messages" in variables or (conversation.wishes.tools and "tools" in variables):
            raise bad_field("chat_template_kwargs", "messages and tools cannot be set here")
        if effort and "reasoning_effort" in self._source:
            variables.setdefault("reasoning_effort", _HARMONY_EFFORTS[effort] if self._format is HARMONY else effort)
        elif effort and "enable_thinking" in self._source:
            variables.setdefault("enable_thinking", effort != "none")
        return variables

    def _layout_after(self, prompt: list[int]) -> Layout:
        """For a new turn, whose reasoning the template may have opened or closed."""
        ending = self._tokenizer.decode(prompt[-16:], keep_special=True).rstrip()
        if not self._tags or ending.endswith(self._tags.closing):
            return Layout(self._format)
        return Layout(self._format, self._tags, is_reasoning=ending.endswith(self._tags.opening))

    def _layout_within(self, begun: str) -> Layout:
        """For a turn that goes on from this text."""
        if self._tags and begun.lstrip().startswith(self._tags.opening):
            _, closing, content = begun.partition(self._tags.closing)
            if not closing:
                return Layout(self._format, self._tags, is_reasoning=True)
            return Layout(self._format, written=content.lstrip(), follows_reasoning=not content.strip())
        return Layout(self._format, written=begun)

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
        needed = {"tool": 1, "call": 2, "result": 3}[probed]
        messages = messages[:needed]
        variables: dict[str, Any] = {}
        if has_tools:
            messages, variables = self._with_tools(messages, [Tool(tool)], {})
        try:
            return _PROBE in self._encoder.template.render(variables | {"messages": messages})
        except InputError:
            return False
