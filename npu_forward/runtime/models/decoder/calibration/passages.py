"""The token ids that calibration reads: from the built-in text and chats, or from the user's file."""

import hashlib
import json
import math
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Self

from npu_forward.errors import InputError, ModelError
from npu_forward.packs.format.manifest import BUILT_IN
from npu_forward.packs.format.names import CHAT_TEMPLATE, TOKENIZER
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.paths import user_path
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.template import ChatTemplate
from npu_forward.runtime.text.tokenizer import Tokenizer

PASSAGE = 256  # tokens. Each passage is a sequence of its own, and one pass.
_MOST_PASSAGES = {"int8": 24, "int4": 64}  # int4 gains more from a long text, and may take longer
_TOKENS_PER_CHANNEL = 24  # is plenty, so a narrow model reads less
_EXCERPT = 16 * PASSAGE  # characters
_FEWEST_TOKENS = PASSAGE // 2


def _evenly[Item](items: list[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[len(items) * index // count] for index in range(count)]


@dataclass(frozen=True)
class CalibrationText:
    name: str  # as the manifest records it
    text: str
    chats: list[list[dict[str, str]]]

    @classmethod
    def read(cls, path: Path | None) -> Self:
        if path is None:
            text, chats = (files(__package__).joinpath(name).read_text("utf-8") for name in ("text.txt", "chats.json"))
            return cls(BUILT_IN, text, json.loads(chats))
        try:
            text = user_path(path).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read {path} as UTF-8 text for calibration: {error}") from None
        return cls(hashlib.sha256(text.encode()).hexdigest(), text, [])

    def passages(self, checkpoint: Checkpoint, decoder: DecoderConfig, weights: str) -> list[list[int]]:
        """Spread over the whole text. There are none if the model has no tokenizer."""
        if TOKENIZER not in checkpoint.texts:
            if self.name != BUILT_IN:
                raise InputError(f"the model has no {TOKENIZER}, so it cannot read a calibration text")
            return []
        tokenizer = Tokenizer(TextAssets(checkpoint.texts[TOKENIZER]))
        most = min(_MOST_PASSAGES[weights], math.ceil(decoder.hidden_size * _TOKENS_PER_CHANNEL / PASSAGE))
        starts = _evenly(list(range(0, len(self.text), _EXCERPT)), most)
        ids = tokenizer.encode_bare("".join(self.text[start : start + _EXCERPT] for start in starts))
        if self.name != BUILT_IN and len(ids) < _FEWEST_TOKENS:
            raise InputError(
                f"the calibration text has {len(ids)} tokens; it needs {_FEWEST_TOKENS}, and thousands help"
            )
        opening = tokenizer.encode("")[:1]  # the start token, if the model has one
        step = PASSAGE - len(opening)
        passages = [opening + ids[first : first + step] for first in range(0, len(ids), step)]
        passages += [tokenizer.encode_bare(chat)[:PASSAGE] for chat in self._rendered_chats(checkpoint)]
        known = ([token for token in passage if token < decoder.vocab_size] for passage in passages)
        return _evenly([passage for passage in known if passage], most)

    def _rendered_chats(self, checkpoint: Checkpoint) -> list[str]:
        # Some templates print today's date, which would make each day's pack differ.
        fixed = {"strftime_now": lambda _layout: "1 January 2025", "add_generation_prompt": False}
        try:
            template = ChatTemplate(checkpoint.texts[CHAT_TEMPLATE], checkpoint.special_tokens)
            return [template.render(fixed | {"messages": chat}) for chat in self.chats]
        except (KeyError, InputError, ModelError):  # the model still runs on raw text
            return ["\n\n".join(message["content"] for message in chat) for chat in self.chats]
