"""Token ids to text as they arrive, without a broken character or any part of a stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from npu_forward.runtime.text.tokenizer import Tokenizer


class StopStrings:
    """Passes text through, holding back an ending that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]  # the one that ends first, however the text was cut into tokens
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class TextStream(StopStrings):
    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str] = (), after: Sequence[int] = (), keep_special: bool = False
    ) -> None:
        """`after` is the prompt that the text continues: some decoders drop the first space of a text."""
        super().__init__(stops)
        self._backend = tokenizer.backend
        context = list(after[-8:])
        if self._backend.decode(context).endswith("\ufffd"):
            context = []
        self._decoder = DecodeStream(context, skip_special_tokens=not keep_special)

    def push_token(self, token: int) -> str:
        return self.push(self._decoder.step(self._backend, token) or "")
