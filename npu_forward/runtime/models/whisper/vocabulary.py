"""Whisper's special tokens, whose ids differ between models, and its text."""

from collections.abc import Iterable

from npu_forward.errors import InputError, ModelError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.models.whisper.config import WINDOW_POSITIONS
from npu_forward.runtime.speech.languages import code_of
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer

_ENGLISH_ONLY_SIZE = 51_864


class Vocabulary:
    """Ids run: text, `end`, `start`, languages, the other special tokens, timestamps."""

    def __init__(self, pack: Pack, size: int) -> None:
        self._tokenizer = Tokenizer(TextAssets.of(pack))
        self.size = size
        self.end, self.start = self._id("endoftext"), self._id("startoftranscript")
        self.tasks = {task: self._id(task) for task in ("translate", "transcribe")}
        self.previous, self.no_speech = self._id("startofprev"), self._id("nospeech", "nocaptions")
        self.no_timestamps = self._id("notimestamps")
        self.first_timestamp = self.no_timestamps + 1
        if self.first_timestamp + WINDOW_POSITIONS + 1 != size:
            raise ModelError(f"the tokenizer does not fit a Whisper model with vocab_size {size}")

        settings = pack.manifest.config | pack.manifest.generation_config
        language_ids = range(self.start + 1, self.tasks["translate"])
        is_multilingual = settings.get("is_multilingual", size != _ENGLISH_ONLY_SIZE)
        self.languages: dict[str, int] = {}  # each code's token; none in an English-only model
        if is_multilingual:
            for token in language_ids:
                spelling = self._tokenizer.token_bytes(token).decode()
                self.languages[spelling.removeprefix("<|").removesuffix("|>")] = token
        symbols = [token for token in settings.get("suppress_tokens") or [] if token in range(size)]
        special = [self.start, *self.tasks.values(), self.previous, self._id("startoflm"), self.no_speech]
        self.suppressed = sorted({*symbols, *special})

    def encode(self, text: str) -> list[int]:
        """Text tokens only: what looks like a special token or a timestamp stays text."""
        try:
            return self._tokenizer.encode_literally(text)
        except InputError as error:
            raise InputError(f"prompt: {error}") from None

    def is_timestamp(self, token: int) -> bool:
        return token >= self.first_timestamp

    def text_tokens(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token < self.end]

    def decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(self.text_tokens(tokens))

    def language_code(self, language: str) -> str | None:
        """None if the language is to be detected."""
        code = code_of(language)
        if code is not None and code not in (self.languages or ["en"]):
            known = ", ".join(sorted(self.languages)) or "only en"
            raise InputError(f"the model does not know the language {language[:40]!r}; it knows {known}")
        return code

    def opening(self, language: str, task: str) -> list[int]:
        """The tokens that tell the model what to do with a window."""
        return [self.start, self.languages[language], self.tasks[task]] if self.languages else [self.start]

    def _id(self, *names: str) -> int:
        for name in names:
            if (token := self._tokenizer.added.get(f"<|{name}|>")) is not None:
                return token
        raise ModelError(f"the tokenizer has no <|{names[0]}|>, so it is not Whisper's")
