"""Reads GPT-OSS's answer: a run of messages, each with a header that names its channel and its recipient."""

import re
from collections.abc import Sequence
from typing import Literal

from npu_forward.runtime.generation.chat.calls import call_with
from npu_forward.runtime.generation.chat.formats import CHANNEL, CONSTRAIN, END, MESSAGE, START, Layout
from npu_forward.runtime.generation.chat.readers import Reader
from npu_forward.runtime.text.tokenizer import Tokenizer

type _State = Literal["header", "reasoning", "content", "call"]

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?(\S+)")


class ChannelReader(Reader):
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], layout: Layout) -> None:
        super().__init__(tokenizer, stops, markers=[START, CHANNEL, CONSTRAIN, MESSAGE, END])
        self._state: _State = "content" if layout.written else "header"
        self._header = self._arguments = self._recipient = ""
        self._written: set[_State] = set()  # the kinds of message that there have been
        self.may_end_early = True  # after its one call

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
        if self._state != "header":  # any marker ends a message
            self._on_end(cut_off=False)
            self._state, self._header = "header", ""
        if marker != MESSAGE:
            self._header += " "  # it parts the header's words
        elif recipient := _RECIPIENT.search(self._header):
            self._state = "call"
            self._recipient, self._arguments = recipient[1], ""
        else:
            self._state = "reasoning" if "analysis" in self._header else "content"
            if self._state in self._written:
                self._on_text("\n")  # between two messages of one kind
            self._written.add(self._state)

    def _on_end(self, cut_off: bool) -> None:
        if self._state != "call":
            return
        if call := call_with(self._recipient, self._arguments):
            self._call(call)
        elif not cut_off:
            self._content(self._arguments)
