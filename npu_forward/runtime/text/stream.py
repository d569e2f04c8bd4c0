"""Token ids to text as they arrive, without a broken character or any part of a stop string."""

import codecs
from collections.abc import Sequence

from npu_forward.runtime.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, opens_text: bool = True, keep_special: bool = False) -> None:
        """Unless it `opens_text`, it continues a prompt, and so keeps its first space."""
        self._tokenizer, self._opens_text, self._keep_special = tokenizer, opens_text, keep_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def decode(self, token: int) -> str:
        """The characters that this token completes."""
        tokenizer = self._tokenizer
        if token in tokenizer.special and not self._keep_special:
            return ""
        data = tokenizer.opening_bytes(token) if self._opens_text else tokenizer.token_bytes(token)
        self._opens_text = False
        return self._utf8.decode(data)


def split_at_first(text: str, wanted: Sequence[str]) -> tuple[str, str, str]:
    """Like `str.partition`, for whichever string ends first, which does not depend on how the text arrived.

    If none is there, the last part is the ending that could still become one.
    """
    if found := [(at + len(each), at) for each in wanted if (at := text.find(each)) >= 0]:
        end, start = min(found)
        return text[:start], text[start:end], text[end:]
    for start in range(len(text) if wanted else 0):
        ending = text[start:]
        if any(each.startswith(ending) for each in wanted):
            return text[:start], "", ending
    return text, "", ""


class StopStrings:
    """Passes text through, holding back an ending that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""  # once stopped, all that was cut off
        self.stopped = False

    def push(self, text: str) -> str:
        if self.stopped:
            self.held += text
            return ""
        passed, stop, rest = split_at_first(self.held + text, self._stops)
        self.held, self.stopped = stop + rest, bool(stop)
        return passed

    def flush(self) -> str:
        if self.stopped:
            return ""
        held, self.held = self.held, ""
        return held


class TextStream(StopStrings):
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), after: Sequence[int] = ()) -> None:
        super().__init__(stops)
        self._detokenizer = Detokenizer(tokenizer, opens_text=not after)

    def push_token(self, token: int) -> str:
        return self.push(self._detokenizer.decode(token))
