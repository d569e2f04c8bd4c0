"""How each family writes tool calls and reasoning, and which family a model's template belongs to."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from npu_forward.runtime.text.tokenizer import Tokenizer

CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"  # Mistral's
# GPT-OSS's, whose format is called Harmony.
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


@dataclass(frozen=True)
class CallFormat:
    # "object" is {"name": ..., "arguments": ...} and "list" a JSON list of those. "named" is name[ARGS]{...}.
    body: Literal["object", "list", "named", "channels"]
    opening: str = ""
    closing: str = ""
    other_opening: str = ""  # that the model writes too, whatever its template says
    padding: str = ""  # on both sides of the body, and between calls
    arguments_key: str = "arguments"
    unmarked: bool = False  # an answer that is nothing but the body counts as a call too
    parallel: bool = True
    tools_in_system_message: bool = False  # as JSON text, under the message's "tools"
    short_ids: bool = False  # the template insists on nine letters and digits
    writes_ids: bool = False  # the model writes an id of its own after the name

    @property
    def openings(self) -> list[str]:
        return [marker for marker in (self.opening, self.other_opening) if marker]


HERMES = CallFormat("object", "<tool_call>", "</tool_call>", padding="\n")
LLAMA = CallFormat("object", arguments_key="parameters", unmarked=True, parallel=False)
MISTRAL_LIST = CallFormat("list", "[TOOL_CALLS]", short_ids=True)
MISTRAL_NAMED = CallFormat("named", "[TOOL_CALLS]", short_ids=True)
MISTRAL_WITH_IDS = CallFormat("named", "[TOOL_CALLS]", short_ids=True, writes_ids=True)
GRANITE = CallFormat("list", "<|tool_call|>", other_opening="<tool_call>", unmarked=True)
PHI = CallFormat("list", "<|tool_call|>", "<|/tool_call|>", unmarked=True, tools_in_system_message=True)
HARMONY = CallFormat("channels", parallel=False)

# The first row whose text is in the template decides. A row with None is a format that we cannot read,
# and that a later row would otherwise take for its own.
_SIGNS: list[tuple[str, CallFormat | None]] = [
    (CHANNEL, HARMONY),
    (CALL_ID, MISTRAL_WITH_IDS),
    (ARGS, MISTRAL_NAMED),
    ("[TOOL_CALLS]", MISTRAL_LIST),
    ("<|/tool|>", PHI),
    ("<|tool_call|>", GRANITE),
    ("<function=", None),
    ("<arg_key>", None),
    ("<tool_call>", HERMES),
    ("ipython", LLAMA),
]


class Tags(NamedTuple):
    opening: str
    closing: str


class Layout(NamedTuple):
    """How the model will write a turn."""

    calls: CallFormat | None
    reasoning: Tags | None = None  # None too if the prompt has closed the reasoning
    is_reasoning: bool = False  # the prompt has opened it
    written: str = ""  # content that the prompt ends with, and that the turn goes on from
    follows_reasoning: bool = False  # the prompt ends with the model's own closing tag


_REASONING_TAGS = [Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]")]


def call_format_of(template: str) -> CallFormat | None:
    return next((found for sign, found in _SIGNS if sign in template), None)


def reasoning_tags_of(template: str, tokenizer: Tokenizer) -> Tags | None:
    for tags in _REASONING_TAGS:
        if tags.closing in tokenizer.added or tags.opening in template or tags.closing in template:
            return tags
    return None


def marker_id(tokenizer: Tokenizer, marker: str) -> int | None:
    """A marker's token, or None if it is spelled out as text."""
    token = tokenizer.added.get(marker)
    return token if token in tokenizer.control else None
