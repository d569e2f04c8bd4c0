"""Text to token ids, and each token's bytes."""

import copy
import json
import re
from collections.abc import Iterable
from functools import cache, cached_property

import tokenizers

from npu_forward.errors import ContextOverflowError, InputError, ModelError
from npu_forward.packs.format.names import TOKENIZER
from npu_forward.runtime.text.assets import TextAssets

_TAG = re.compile("<.+>")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's fallback
_SLICE = 1 << 16  # characters; a longer text is counted a slice at a time before it is tokenised whole
_TOKENS_ADDED_BY_A_CUT = 16  # at most, where a slice ends in the middle of a word


@cache
def byte_alphabet() -> dict[str, int]:
    """The characters that stand for bytes in a byte-level vocabulary. A printable byte stands for itself."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


class Tokenizer:
    def __init__(self, assets: TextAssets, context: int | None = None) -> None:
        """Text that is far too long for `context` tokens is refused without being tokenised whole."""
        if assets.tokenizer is None:
            raise ModelError(f"the model has no {TOKENIZER}, so it takes only token ids")
        self.assets, self._context = assets, context
        try:
            self._spec = tokenizers.Tokenizer.from_str(assets.tokenizer)
            self._spec.truncation = self._spec.padding = None
            self._compiled = self._spec.compile()
        except ValueError as error:
            raise ModelError(f"the model's {TOKENIZER} is not valid: {error}") from None
        added = self._compiled.added_tokens
        self.size = max(self._compiled.get_vocab_size(), max(added, default=-1) + 1)
        self.added = {token.content: index for index, token in added.items()}
        self.special = {index: token.content for index, token in added.items() if token.special}
        # Tags such as Qwen's </tool_response> steer the model, though its tokenizer does not call them special.
        self.control = {
            index: token for index, token in added.items() if token.special or _TAG.fullmatch(token.content)
        }
        self._bytes = {index: token.content.encode() for index, token in self.control.items()}

    def encode(self, text: str) -> list[int]:
        """Raw text. Special tokens in it count, and the tokenizer adds what it usually does, but no second BOS."""
        self.check(text)
        ids = self._compiled.encode(text).ids
        bos = self.added.get(self.assets.special_tokens.get("bos_token", ""))
        has_two_starts = ids[:2] == [bos, bos] and len(self.encode_bare(text)) < len(ids)
        return ids[1:] if has_two_starts else ids

    def encode_bare(self, text: str) -> list[int]:
        """Special tokens in the text count, and none is added."""
        self.check(text)
        return self._compiled.encode(text, add_special_tokens=False).ids

    def encode_literally(self, text: str) -> list[int]:
        """What looks like a control token stays text."""
        self.check(text)
        return self._literal.encode(text, add_special_tokens=False, encode_special_tokens=True).ids

    def literal_with(self, extra: Iterable[tokenizers.AddedToken]) -> tokenizers.CompiledTokenizer:
        """A tokenizer whose `encode_special_tokens` covers every control token, and which knows `extra` too."""
        spec = copy.copy(self._spec)
        spec.add_special_tokens([token.content for token in self.control.values() if not token.special])
        spec.add_tokens(list(extra))
        return spec.compile()

    def check(self, text: str) -> None:
        """Refuse text that is not Unicode, or that is sure not to fit the context."""
        least = 0
        for start in range(0, len(text), _SLICE):
            part = text[start : start + _SLICE]
            try:
                part.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"the text is not valid UTF-8 at character {start + error.start}") from None
            if self._context and len(text) > 2 * _SLICE:
                least += len(self._compiled.encode(part, add_special_tokens=False)) - _TOKENS_ADDED_BY_A_CUT
                if least > self._context:
                    raise ContextOverflowError(f"at least {least}", self._context)

    def decode(self, ids: Iterable[int], keep_special: bool = False) -> str:
        return self._compiled.decode(list(ids), skip_special_tokens=not keep_special)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text that has begun. An id that the tokenizer does not have adds nothing."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def token_text(self, token: int) -> str:
        """The token's name for people. A byte that is only part of a character is written as an escape."""
        return self.token_bytes(token).decode(errors="backslashreplace")

    def opening_bytes(self, token: int) -> bytes:
        """What the token is at the very start of a text, where SentencePiece drops a space."""
        within = self.token_bytes(token)
        drops_space = within.startswith(b" ") and not self.decode([token]).startswith(" ")
        return within[1:] if drops_space else within

    def vocabulary(self, with_added_tokens: bool = True) -> dict[str, int]:
        return self._compiled.get_vocab(with_added_tokens)

    @cached_property
    def _literal(self) -> tokenizers.CompiledTokenizer:
        return self.literal_with([])

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = self._spec.decoder
        described = json.loads(decoder.__getstate__()) if decoder else {}
        return any(step.get("type") == "ByteLevel" for step in described.get("decoders", [described]))

    def _find_bytes(self, token: int) -> bytes:
        piece = self._compiled.id_to_token(token)
        if piece is None:
            return b""
        if self._is_byte_level:
            alphabet = byte_alphabet()
            is_spelled_in_bytes = piece not in self.added and all(symbol in alphabet for symbol in piece)
            return bytes(alphabet[symbol] for symbol in piece) if is_spelled_in_bytes else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # The second copy shows what the decoder makes of the token when it does not open the text.
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()
