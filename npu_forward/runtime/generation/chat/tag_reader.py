"""Reads the answer of a model that puts tags around its reasoning and its tool calls."""

from collections.abc import Sequence
from typing import Literal

from npu_forward.runtime.generation.chat.calls import parse_calls
from npu_forward.runtime.generation.chat.formats import ARGS, CALL_ID, Layout
from npu_forward.runtime.generation.chat.readers import Reader
from npu_forward.runtime.generation.request import Wishes
from npu_forward.runtime.text.tokenizer import Tokenizer

# "start": nothing but white space, or reasoning, has come so far.
# "call": inside a call's tags. "unmarked": inside what looks like a call without any.
type _State = Literal["start", "reasoning", "content", "call", "unmarked"]

_CALL_STARTS = ('{"name"', '{"type":"function"', '[{"name"')  # without white space
_CALL_START_CHARACTERS = 64  # enough to hold one of those, with its white space


def _first_state(layout: Layout) -> _State:
    if layout.is_reasoning:
        return "reasoning"
    return "content" if layout.written else "start"


class TagReader(Reader):
    """White space next to a tag belongs to the tag."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], layout: Layout, wishes: Wishes) -> None:
        self._wishes = wishes
        self._format = layout.calls if wishes.tools else None
        # A tag that the model does not have is "".
        self._think, self._end_think = layout.reasoning or ("", "")
        self._openings = self._format.openings if self._format else []
        self._closing = self._format.closing if self._format else ""
        markers = [self._think, self._end_think, *self._openings, self._closing]
        if self._format and self._format.body == "named":
            markers += [CALL_ID, ARGS]
        super().__init__(tokenizer, stops, opens_text=not layout.written, markers=markers)
        self._special = set(tokenizer.special.values())
        self._state = _first_state(layout)
        self._follows_tag = layout.is_reasoning or layout.follows_reasoning
        self._space = ""  # trailing, and held in case a tag follows
        self._body = ""  # of the call being written
        self._lead_in = ""  # the text that opened it, which becomes content if it proves to be no call
        self._is_parallel = wishes.parallel and (not self._format or self._format.parallel)
        if not self._is_parallel:
            self.may_end_early = True  # after its one call

    @property
    def is_done(self) -> bool:
        return super().is_done or (self.calls > 0 and not self._is_parallel)

    @property
    def has_begun_a_call(self) -> bool:
        return super().has_begun_a_call or self._state == "call"

    @property
    def settled(self) -> int:
        return super().settled - len(self._space)

    def _on_text(self, text: str) -> None:
        if self._state == "call":
            self._body += self._stops.visible(text)
            return
        text = text.lstrip() if self._follows_tag else self._space + text
        visible = text.rstrip()
        self._space = text[len(visible) :]
        if not visible:
            return
        self._follows_tag = False
        if self._state == "reasoning":
            self._reasoning(visible)
        elif self._state in ("start", "unmarked") and self._format and self._format.unmarked:
            self._watch_unmarked(visible)
        else:
            self._state = "content"
            self._content(visible)

    def _watch_unmarked(self, text: str) -> None:
        """Hold back the start of the content for as long as it could be a call."""
        self._body += text
        start = "".join(self._body[:_CALL_START_CHARACTERS].split())
        if any(start.startswith(each) or each.startswith(start) for each in _CALL_STARTS):
            self._state = "unmarked"
        else:
            self._give_up_call()

    def _on_marker(self, marker: str) -> None:
        if self._state == "call":
            self._on_marker_in_call(marker)
        elif self._state == "reasoning" and marker == self._end_think:
            self._think = ""  # reasoning cannot open a second time
            self.is_past_reasoning = True
            self._enter("start")
        elif self._state == "start" and marker == self._think:
            self._enter("reasoning")
        elif marker in self._openings and (self._state == "start" or self._may_call_after_text):
            self._open_call(marker)
        elif self._shows_as_text(marker):
            self._on_text(marker)

    def _on_marker_in_call(self, marker: str) -> None:
        may_end_call = marker in self._openings or marker == self._closing
        has_ended_call = may_end_call and self._complete_call()
        if not has_ended_call:
            self._body += marker  # a part of the call, or text in one of its strings
        elif marker in self._openings:
            self._open_call(marker)

    def _shows_as_text(self, marker: str) -> bool:
        """For a marker that is out of place. Special tokens and the tokens of reasoning's tags are dropped."""
        is_dropped_token = marker in self._special or marker in (self._think, self._end_think)
        return marker in self._spelled or not is_dropped_token

    @property
    def _may_call_after_text(self) -> bool:
        return self._state == "content" and self._wishes.schema is None

    def _on_end(self, cut_off: bool) -> None:
        if self._state in ("call", "unmarked"):
            is_whole = self._complete_call()
            if not is_whole and not cut_off:  # half a call that was cut off is dropped
                self._give_up_call()
        if self._state in ("start", "content"):
            space, self._space = self._space, ""
            self._content(space)

    def _enter(self, state: _State) -> None:
        self._state = state
        self._follows_tag = True
        self._space = ""

    def _open_call(self, marker: str) -> None:
        self._lead_in = self._space + ("" if marker in self._special else marker)
        self._enter("call")

    def _complete_call(self) -> bool:
        """Give out the calls that the body holds. False if it holds none, and then nothing changes."""
        assert self._format
        calls, rest = parse_calls(self._body, self._format)
        names = {tool.name for tool in self._wishes.tools}
        is_plain_json = self._state == "unmarked" and any(call.name not in names for call in calls)
        if not calls or is_plain_json:
            return False
        for call in calls:
            self._call(call)
        self._body = ""
        self._enter("content")
        is_broken_call = rest.lstrip(" \n;,").startswith("{")
        if not is_broken_call:
            self._on_text(rest)
        return True

    def _give_up_call(self) -> None:
        """What is no call after all is content, so that nothing that the model wrote is lost."""
        self._content(self._lead_in + self._body)
        self._state = "content"
        self._body = ""
        self._follows_tag = False
