"""Reads an answer's tokens as content, reasoning and tool calls. A call comes out only once it is whole.

`Reader` finds markers and stop strings. Its subclasses, in tag_reader.py and channel_reader.py, give markers a meaning.
"""

from collections.abc import Iterable, Sequence

from npu_forward.runtime.generation.chat.formats import marker_id
from npu_forward.runtime.generation.events import Part, Text, ToolCall
from npu_forward.runtime.text.stream import Detokenizer, StopStrings, split_at_first
from npu_forward.runtime.text.tokenizer import Tokenizer


class Reader:
    """Reads everything as content. Stop strings apply to the content alone."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], opens_text: bool = True, markers: Iterable[str] = ()
    ) -> None:
        self._stops = StopStrings(stops, tokenizer.special)
        self._detokenizer = Detokenizer(tokenizer, opens_text, self._stops.stand_ins)
        # A marker is either a token of its own, or is spelled out in ordinary text.
        ids = {marker: marker_id(tokenizer, marker) for marker in markers if marker}
        self._marker_tokens = {token: marker for marker, token in ids.items() if token is not None}
        self._spelled = [marker for marker, token in ids.items() if token is None]
        self._unscanned = ""  # text that is held back, as it may be the start of a spelled marker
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
    def has_begun_a_call(self) -> bool:
        """It may have been cut off."""
        return self.calls > 0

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
            if not cut_off:  # in an answer that was cut off, held-back text is probably half a tag
                self._flush_unscanned()
            self._on_end(cut_off)
            if held := self._stops.flush():
                self._parts.append(Text("content", held))
        return self._take_parts()

    def _on_text(self, text: str) -> None:
        self._content(text)

    def _on_marker(self, marker: str) -> None:
        """One of the `markers` has been read."""

    def _on_end(self, cut_off: bool) -> None:
        """The answer is over: give out what is still held. `cut_off` says that the model had not finished."""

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
