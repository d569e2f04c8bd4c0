"""Tool calls out of the text that a model wrote for them."""

import json
import re
from typing import Any

from npu_forward.runtime.generation.chat.formats import ARGS, CALL_ID, CallFormat
from npu_forward.runtime.generation.events import ToolCall

_DECODER = json.JSONDecoder(strict=False)  # models put raw line breaks in strings
_NAMED = re.compile(
    rf"""
    \s* ( [^\[{{\n]* [^\[{{\s] ) \s*          # the tool's name: one line, with no bracket or brace
    (?: {re.escape(CALL_ID)} \s* \w* \s* )?   # perhaps an id of the model's own
    {re.escape(ARGS)} \s*
    """,
    re.VERBOSE,
)
_GAP = re.compile(r"[\s;,]*")  # between calls; it also matches nothing
_MALFORMED = (ValueError, KeyError, TypeError, RecursionError)


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not (isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
        raise TypeError
    json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN, and half a surrogate pair
    return ToolCall(name, arguments)


def _from_object(call: Any) -> ToolCall:
    return _call(call["name"], call.get("arguments", call.get("parameters", {})))


def call_with(name: str, arguments: str) -> ToolCall | None:
    try:
        return _call(name, arguments)
    except _MALFORMED:
        return None


def parse_calls(body: str, call_format: CallFormat) -> tuple[list[ToolCall], str]:
    """The whole calls that `body` starts with, and the text after them."""
    calls: list[ToolCall] = []
    done = 0  # characters that the calls so far take
    try:
        if call_format.body == "named" and (head := _NAMED.match(body)):
            arguments, end = _DECODER.raw_decode(body, head.end())
            return [_call(head[1], arguments)], body[end:]
        while gap := _GAP.match(body, done):  # until what follows is no call, which raises
            value, end = _DECODER.raw_decode(body, gap.end())
            objects = value if isinstance(value, list) else [value]
            calls += [_from_object(each) for each in objects]
            done = end
    except _MALFORMED:
        pass
    return calls, body[done:]
