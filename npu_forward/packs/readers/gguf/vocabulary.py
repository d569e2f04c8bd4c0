"""A GGUF file's vocabulary, as a tokenizer.json."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from npu_forward.errors import ModelError
from npu_forward.packs.readers.byte_level import SPLITS, START_BY_DEFAULT, byte_level

_SPACE = "▁"


class GgufVocabulary:
    def __init__(self, fields: dict[str, Any]) -> None:
        self._is_phi3 = fields.get("general.architecture") == "phi3"
        self._keys = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
        self.tokens: list[str] = self._keys.get("tokens", [])
        # Backwards, so that a token that is listed twice keeps its first id.
        self._ids = {token: index for index, token in reversed(list(enumerate(self.tokens)))}

    def special_tokens(self) -> dict[str, str]:
        roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        ids = {name: self._id(role) for name, role in roles.items()}
        return {name: self.tokens[index] for name, index in ids.items() if index is not None}

    def end_ids(self) -> list[int]:
        ids = [self._id(role) for role in ("eos", "eot", "eom")]
        return [index for index in ids if index is not None]

    def tokenizer_json(self) -> str:
        kind, splitting = self._keys.get("model"), self._keys.get("pre")
        if kind not in ("gpt2", "llama"):
            raise ModelError(f"the GGUF tokenizer model {kind!r} is not supported")
        if kind == "gpt2" and splitting not in SPLITS:
            raise ModelError(f"the GGUF pre-tokenizer {splitting!r} is not supported; these are: {', '.join(SPLITS)}")
        try:
            merges = self._keys.get("merges", ())
            tokenizer = byte_level(self._ids, merges, str(splitting)) if kind == "gpt2" else self._sentencepiece()
            tokenizer.compile()  # which is where the library checks it
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ModelError(f"the GGUF file's vocabulary is not valid: {error}") from None
        tokenizer.add_tokens(self._added_tokens(strips=self._is_phi3 and kind == "llama"))
        start = self._id("bos")
        starts_by_default = kind == "llama" or splitting in START_BY_DEFAULT
        if start is not None and self._keys.get("add_bos_token", starts_by_default):
            tokenizer.post_processor = processors.TemplateProcessing([{"ids": [start]}, {"seq": "A"}])
        return tokenizer.to_str()

    def _id(self, role: str) -> int | None:
        at = self._keys.get(f"{role}_token_id")
        return at if isinstance(at, int) and 0 <= at < len(self.tokens) else None

    def _added_tokens(self, strips: bool) -> list[AddedToken]:
        """Phi-3's turn markers swallow the space after them, which its files do not record."""
        is_special = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
        keeps_space = ("<unk>", "<s>", "<|endoftext|>")
        return [
            AddedToken(token, special=is_special[kind], normalized=False, rstrip=strips and token not in keeps_space)
            for token, kind in zip(self.tokens, self._keys.get("token_type", ()), strict=False)
            if kind in is_special
        ]

    def _sentencepiece(self) -> Tokenizer:
        """SentencePiece joins the two neighbours that make the best-scored piece, which a list of merges can say."""
        ids, scores = self._ids, self._keys["scores"]
        best_first = sorted(ids, key=lambda piece: (-scores[ids[piece]], ids[piece]))
        merges = []
        for piece in best_first:
            for cut in reversed(range(1, len(piece))):
                if piece[:cut] in ids and piece[cut:] in ids:
                    merges.append((piece[:cut], piece[cut:]))
        unknown = self.special_tokens().get("unk_token")
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._keys.get("add_space_prefix", True):
            encoding.insert(0, normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", 1, 0))
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return tokenizer
