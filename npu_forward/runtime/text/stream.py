"""Token ids to text as they arrive, without a broken character or any part of a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from npu_forward.runtime.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = (), keep_special: bool = False) -> None:
        """`after` is the prompt that the text continues: some decoders drop the first space of a text."""
        self._backend, self._skip_special = tokenizer.backend, not keep_special
        # The context must hold whole characters only: one stray byte spoils a whole run of byte tokens.
        endings = (list(after[-length:]) for length in range(8, 0, -1))
        context = next((ids for ids in endings if _BROKEN not in self._backend.decode(ids)), [])
        self._decoder = DecodeStream(context, skip_special_tokens=self._skip_special)

    def decode(self, token: int) -> str:
        """The characters that this token completes."""
        try:
            return self._decoder.step(self._backend, token) or ""
        except Exception:  # the library's only way to say that a stray byte has spoilt text that it gave out before
            self._decoder = DecodeStream([token], skip_special_tokens=self._skip_special)
            return _BROKEN + str(self._backend.decode([token], skip_special_tokens=self._skip_special))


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
        self._detokenizer = Detokenizer(tokenizer, after)

    def push_token(self, token: int) -> str:
        return self.push(self._detokenizer.decode(token))
