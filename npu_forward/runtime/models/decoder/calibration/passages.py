"""The token ids that calibration reads: from the built-in text and chats, or from the user's file."""

import math

from npu_forward.errors import InputError, ModelError
from npu_forward.packs.format.manifest import BUILT_IN
from npu_forward.packs.format.names import CHAT_TEMPLATE, TOKENIZER
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.runtime.models.calibration import CalibrationText
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.template import ChatTemplate
from npu_forward.runtime.text.tokenizer import Tokenizer

PASSAGE = 256  # tokens. Each passage is a sequence of its own, and one pass.
_TOKENS_PER_CHANNEL = 24  # more than this adds little, so a narrow model reads less
_EXCERPT = 16 * PASSAGE  # characters
_FEWEST_TOKENS = PASSAGE // 2


def _evenly[Item](items: list[Item], most: int) -> list[Item]:
    count = min(len(items), most)
    return [items[len(items) * index // count] for index in range(count)]


def passages_of(
    source: CalibrationText, checkpoint: Checkpoint, decoder: DecoderConfig, most_passages: int
) -> list[list[int]]:
    """Spread over the whole text. There are none if the model has no tokenizer."""
    if TOKENIZER not in checkpoint.texts:
        if source.name != BUILT_IN:
            raise InputError(f"the model has no {TOKENIZER}, so it cannot read a calibration text")
        return []
    tokenizer = Tokenizer(TextAssets(checkpoint.texts[TOKENIZER]))
    most = min(most_passages, math.ceil(decoder.hidden_size * _TOKENS_PER_CHANNEL / PASSAGE))
    starts = _evenly(list(range(0, len(source.text), _EXCERPT)), most)
    ids = tokenizer.encode_bare("".join(source.text[start : start + _EXCERPT] for start in starts))
    if source.name != BUILT_IN and len(ids) < _FEWEST_TOKENS:
        raise InputError(f"the calibration text has {len(ids)} tokens; it needs {_FEWEST_TOKENS}, and thousands help")
    opening = tokenizer.encode("")[:1]  # the start token, if the model has one
    step = PASSAGE - len(opening)
    passages = [opening + ids[first : first + step] for first in range(0, len(ids), step)]
    passages += [tokenizer.encode_bare(chat)[:PASSAGE] for chat in _rendered_chats(source, checkpoint)]
    embeddable = [_without_unknown(passage, decoder.vocab_size) for passage in passages]
    return _evenly([passage for passage in embeddable if passage], most)


def _without_unknown(passage: list[int], vocabulary_size: int) -> list[int]:
    """A tokenizer may have added tokens for which the model has no embedding."""
    return [token for token in passage if token < vocabulary_size]


def _rendered_chats(source: CalibrationText, checkpoint: Checkpoint) -> list[str]:
    # Some templates print today's date, which would make each day's pack differ.
    fixed = {"strftime_now": lambda _layout: "1 January 2025", "add_generation_prompt": False}
    try:
        template = ChatTemplate(checkpoint.texts[CHAT_TEMPLATE], checkpoint.special_tokens)
        return [template.render(fixed | {"messages": chat}) for chat in source.chats]
    except (KeyError, InputError, ModelError):  # the model still runs on raw text
        return ["\n\n".join(message["content"] for message in chat) for chat in source.chats]
