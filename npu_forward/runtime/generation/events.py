"""What comes of a request."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from npu_forward.runtime.sampling import Logprobs

type Ending = Literal["stop", "length", "tool_calls"]


class Text(NamedTuple):
    kind: Literal["content", "reasoning"]
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


type Part = Text | ToolCall


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    offset: int  # of its text, in characters from the start of the answer


class Event(NamedTuple):
    """What one token added to an answer, or the answer's end."""

    answer: int  # its place among the request's answers, which go prompt by prompt
    parts: list[Part]
    scored: list[Scored]  # tokens whose text is now sure to be in the answer
    ending: Ending | None = None


def text_of(events: list[Event], kind: str = "content") -> str:
    texts = (part for event in events for part in event.parts if isinstance(part, Text))
    return "".join(part.text for part in texts if part.kind == kind)


def calls_of(events: list[Event]) -> list[ToolCall]:
    return [part for event in events for part in event.parts if isinstance(part, ToolCall)]
