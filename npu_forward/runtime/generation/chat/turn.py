"""What is asked of one assistant turn, and the parts that it comes back in."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from npu_forward.runtime.generation.chat.formats import CallFormat, Tags

Schema = dict[str, Any]
NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


class Tool(NamedTuple):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False  # its arguments must fit even when the call is the model's own choice


@dataclass(frozen=True)
class Wishes:
    tools: list[Tool] = field(default_factory=list)  # that the prompt shows
    required: list[Tool] = field(default_factory=list)  # if any, the answer must call one of these
    parallel: bool = True
    schema: Schema | None = None  # of the content

    @property
    def needs_grammar(self) -> bool:
        return bool(self.required) or self.schema is not None or any(tool.strict for tool in self.tools)


class Layout(NamedTuple):
    """How the model will write this turn."""

    calls: CallFormat | None
    reasoning: Tags | None  # None too if the prompt has closed the reasoning
    is_reasoning: bool  # the prompt has opened it


class Text(NamedTuple):
    kind: Literal["content", "reasoning"]
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a whole JSON object
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


Part = Text | ToolCall
