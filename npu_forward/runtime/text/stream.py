"""Token ids to text as they arrive, without a broken character or any part of a stop string."""

import codecs
import re
from collections.abc import Mapping, Sequence

from npu_forward.runtime.text.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800  # decoding never gives one, so they are free to stand for special tokens
_SURROGATES = re.compile("[\ud800-\udfff]")


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, opens_text: bool = True, special: Mapping[int, str] | None = None) -> None:
        """Unless it `opens_text`, it keeps its first space. A special token reads as what `special` has for it."""
        self._tokenizer, self._opens_text, self._special = tokenizer, opens_text, special or {}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def decode(self, token: int) -> str:
        """The characters that this token completes."""
        tokenizer = self._tokenizer
        if token in tokenizer.special:
            return self._special.get(token, "")
        data = tokenizer.opening_bytes(token) if self._opens_text else tokenizer.token_bytes(token)
        self._opens_text = False
        return self._utf8.decode(data)


def split_at_first(text: str, wanted: Sequence[str]) -> tuple[str, str, str]:
    """Like `str.partition`, for whichever string ends first, which does not depend on how the text arrived.

    If none is there, the last part is the ending that could still become one.
    """
    ends_and_starts = []
    for each in wanted:
        if (start := text.find(each)) >= 0:
            ends_and_starts.append((start + len(each), start))
    if ends_and_starts:
        end, start = min(ends_and_starts)
        return text[:start], text[start:end], text[end:]
    first_characters = {each[0] for each in wanted}
    for start in range(len(text)):
        if text[start] in first_characters and any(each.startswith(text[start:]) for each in wanted):
            return text[:start], "", text[start:]
    return text, "", ""


class StopStrings:
    """Passes text through, holding back an ending that may turn out to begin a stop string.

    Special tokens are no part of the text. Those that a stop string names are to be pushed as their `stand_ins`.
    """

    def __init__(self, stops: Sequence[str], special: Mapping[int, str] | None = None) -> None:
        named = {token: text for token, text in (special or {}).items() if any(text in stop for stop in stops)}
        self.stand_ins = {token: chr(_FIRST_SURROGATE + index) for index, token in enumerate(named)}
        self._stops = list(stops)
        for stop in stops:
            with_stand_ins = stop
            for token, text in named.items():
                with_stand_ins = with_stand_ins.replace(text, self.stand_ins[token])
            if with_stand_ins != stop:
                self._stops.append(with_stand_ins)
        self.held = ""  # once stopped, all that was cut off
        self.stopped = False

    def push(self, text: str) -> str:
        if self.stopped:
            self.held += text
            return ""
        passed, stop, rest = split_at_first(self.held + text, self._stops)
        self.held, self.stopped = stop + rest, bool(stop)
        return self.visible(passed)

    def flush(self) -> str:
        if self.stopped:
            return ""
        held, self.held = self.held, ""
        return self.visible(held)

    def visible(self, text: str) -> str:
        return _SURROGATES.sub("", text) if self.stand_ins else text
