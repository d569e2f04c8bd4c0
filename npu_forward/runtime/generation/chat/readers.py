"""Reads an answer's tokens as content, reasoning and tool calls. A call comes out only once it is whole."""

import re
from collections.abc import Iterable, Sequence

from npu_forward.runtime.generation.chat.calls import call_with, parse_calls
from npu_forward.runtime.generation.chat.formats import (
    ARGS,
    CALL_ID,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    START,
    Layout,
    marker_id,
)
from npu_forward.runtime.generation.events import Part, Text, ToolCall
from npu_forward.runtime.generation.request import Wishes
from npu_forward.runtime.text.stream import Detokenizer, StopStrings, split_at_first
from npu_forward.runtime.text.tokenizer import Tokenizer

_CALL_STARTS = ('{"name"', '{"type":"function"', '[{"name"')  # without white space
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?(\S+)")


class Reader:
    """Reads everything as content. Stop strings apply to the content alone."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], opens_text: bool = True, markers: Iterable[str] = ()
    ) -> None:
        self._stops = StopStrings(stops, tokenizer.special)
        self._detokenizer = Detokenizer(tokenizer, opens_text, self._stops.stand_ins)
        ids = {marker: marker_id(tokenizer, marker) for marker in markers if marker}
        self._marker_tokens = {token: marker for marker, token in ids.items() if token is not None}
        self._spelled = [marker for marker, token in ids.items() if token is None]
        self._unscanned = ""  # may be the start of a spelled marker
        self._parts: list[Part] = []
        self.decoded = 0  # characters so far
        self.calls = 0
        self.is_past_reasoning = False  # the tag that closes it has been read
        self.may_end_early = bool(stops)  # whether `is_done` can ever be true

    @property
    def is_done(self) -> bool:
        """Whether the answer ends here, whatever the model would go on to write."""
        return self._stops.stopped

    @property
    def settled(self) -> int:
        """How many of the decoded characters are sure to be no part of a stop string."""
        return self.decoded - len(self._stops.held) - len(self._unscanned)

    def push(self, token: int) -> list[Part]:
        if marker := self._marker_tokens.get(token):
            self._flush_unscanned()
            self._on_marker(marker)
            return self._take_parts()
        text = self._detokenizer.decode(token)
        self.decoded += len(text)
        self._unscanned += text
        while self._unscanned:
            text, marker, self._unscanned = split_at_first(self._unscanned, self._spelled)
            self._on_text(text)
            if not marker:
                break
            self._on_marker(marker)
        return self._take_parts()

    def finish(self, cut_off: bool) -> list[Part]:
        if not self.is_done:
            if not cut_off:  # or else it is the start of a tag, as likely as not
                self._flush_unscanned()
            self._on_end(cut_off)
            if held := self._stops.flush():
                self._parts.append(Text("content", held))
        return self._take_parts()

    def _on_text(self, text: str) -> None:
        self._content(text)

    def _on_marker(self, marker: str) -> None: ...

    def _on_end(self, cut_off: bool) -> None: ...

    def _content(self, text: str) -> None:
        if passed := self._stops.push(text):
            self._parts.append(Text("content", passed))

    def _reasoning(self, text: str) -> None:
        if text := self._stops.visible(text):
            self._parts.append(Text("reasoning", text))

    def _call(self, call: ToolCall) -> None:
        if not self.is_done:
            self._parts.append(call)
            self.calls += 1

    def _flush_unscanned(self) -> None:
        text, self._unscanned = self._unscanned, ""
        self._on_text(text)

    def _take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts


class TagReader(Reader):
    """For models that put tags around reasoning and calls. White space next to a tag belongs to the tag."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], layout: Layout, wishes: Wishes) -> None:
        self._format, self._wishes = layout.calls if wishes.tools else None, wishes
        self._think, self._end_think = layout.reasoning or ("", "")
        self._openings, self._closing = (self._format.openings, self._format.closing) if self._format else ([], "")
        inner = [CALL_ID, ARGS] if self._format and self._format.body == "named" else []
        markers = [self._think, self._end_think, *self._openings, self._closing, *inner]
        super().__init__(tokenizer, stops, not layout.written, markers)
        self._special = set(tokenizer.special.values())
        self._state = "reasoning" if layout.is_reasoning else "content" if layout.written else "start"
        self._follows_tag = layout.is_reasoning or layout.follows_reasoning
        self._space = ""  # trailing, and held in case a tag follows
        self._body = ""  # of the call being written
        self._lead_in = ""  # the text that opened it
        self._is_parallel = wishes.parallel and (not self._format or self._format.parallel)
        self.may_end_early |= not self._is_parallel

    @property
    def is_done(self) -> bool:
        return super().is_done or (self.calls > 0 and not self._is_parallel)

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
        self._body += text
        start = "".join(self._body[:64].split())
        if any(start.startswith(each) or each.startswith(start) for each in _CALL_STARTS):
            self._state = "unmarked"
        else:
            self._give_up_call()

    def _on_marker(self, marker: str) -> None:
        if self._state == "call":
            if marker not in (*self._openings, self._closing) or not self._complete_call():
                self._body += marker  # a part of the call, or text in one of its strings
            elif marker in self._openings:
                self._open_call(marker)
        elif self._state == "reasoning" and marker == self._end_think:
            self._think, self.is_past_reasoning = "", True
            self._enter("start")
        elif self._state == "start" and marker == self._think:
            self._enter("reasoning")
        elif marker in self._openings and (self._state == "start" or self._may_call_after_text):
            self._open_call(marker)
        elif marker in self._spelled or marker not in (*self._special, self._think, self._end_think):
            self._on_text(marker)

    @property
    def _may_call_after_text(self) -> bool:
        return self._state == "content" and self._wishes.schema is None

    def _on_end(self, cut_off: bool) -> None:
        if self._state in ("call", "unmarked") and not self._complete_call() and not cut_off:
            self._give_up_call()
        if self._state in ("start", "content"):
            space, self._space = self._space, ""
            self._content(space)

    def _enter(self, state: str) -> None:
        self._state, self._follows_tag, self._space = state, True, ""

    def _open_call(self, marker: str) -> None:
        self._lead_in = self._space + ("" if marker in self._special else marker)
        self._enter("call")

    def _complete_call(self) -> bool:
        assert self._format
        calls, rest = parse_calls(self._body, self._format)
        names = {tool.name for tool in self._wishes.tools}
        if not calls or (self._state == "unmarked" and any(call.name not in names for call in calls)):
            return False
        for call in calls:
            self._call(call)
        self._body = ""
        self._enter("content")
        if not rest.lstrip(" \n;,").startswith("{"):  # which would be a further call, and a broken one
            self._on_text(rest)
        return True

    def _give_up_call(self) -> None:
        """What is no call after all is content, so that nothing that the model wrote is lost."""
        self._content(self._lead_in + self._body)
        self._state, self._body, self._follows_tag = "content", "", False


class ChannelReader(Reader):
    """For GPT-OSS, whose answer is a run of messages, each with a header that names its channel and recipient."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], layout: Layout) -> None:
        super().__init__(tokenizer, stops, markers=[START, CHANNEL, CONSTRAIN, MESSAGE, END])
        self._state = "content" if layout.written else "header"
        self._header = self._arguments = self._recipient = ""
        self._written: set[str] = set()
        self.may_end_early = True

    @property
    def is_done(self) -> bool:
        return super().is_done or self.calls > 0

    def _on_text(self, text: str) -> None:
        if self._state == "header":
            self._header += text
        elif self._state == "call":
            self._arguments += text
        elif self._state == "reasoning":
            self._reasoning(text)
        else:
            self._content(text)

    def _on_marker(self, marker: str) -> None:
        if self._state != "header":
            self._on_end(cut_off=False)
            self._state, self._header = "header", ""
        if marker != MESSAGE:
            self._header += " "
        elif recipient := _RECIPIENT.search(self._header):
            self._state, self._recipient, self._arguments = "call", recipient[1], ""
        else:
            self._state = "reasoning" if "analysis" in self._header else "content"
            if self._state in self._written:
                self._on_text("\n")
            self._written.add(self._state)

    def _on_end(self, cut_off: bool) -> None:
        if self._state != "call":
            return
        if call := call_with(self._recipient, self._arguments):
            self._call(call)
        elif not cut_off:
            self._content(self._arguments)
