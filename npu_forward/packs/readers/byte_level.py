"""Byte-level BPE tokenizers, for checkpoints that hold a vocabulary and merges but no tokenizer.json."""

from collections.abc import Iterable

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

# How text is cut into words: the patterns of the models' own tokenizers, under llama.cpp's names for them.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _plain_words(digits: str) -> str:
    return "|".join([_SUFFIX, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _cased_words(suffix: str, digits: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3")
_QWEN = ("qwen2", "deepseek-r1-qwen")
SPLITS = {
    "gpt-2": [_GPT2],
    "tekken": [_cased_words("", r"\p{N}")],
    "gpt-4o": [_cased_words(f"{_SUFFIX}?", r"\p{N}{1,3}")],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "refact", "starcoder")},
    **{name: [_plain_words(r"\p{N}{1,3}")] for name in (*_LLAMA3, "dbrx", "smaug-bpe")},
    **{name: [_plain_words(r"\p{N}")] for name in _QWEN},
}
_TAKE_WHOLE_WORDS = (*_LLAMA3, "tekken", "gpt-4o")
START_BY_DEFAULT = (*_LLAMA3, "tekken")  # these put a BOS token before a text unless the file says otherwise


def byte_level(ids: dict[str, int], merges: Iterable[str], splitting: str) -> Tokenizer:
    """Each merge is two tokens with a space between them."""
    parted = [merge.partition(" ") for merge in merges]
    pairs = [(left, right) for left, _, right in parted]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=splitting in _TAKE_WHOLE_WORDS, byte_level=True))
    if splitting in _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[splitting]]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    return tokenizer


def assembled(ids: dict[str, int], merges: Iterable[str], added: dict[str, int], splitting: str) -> str:
    """The content of a tokenizer.json. Tokens of the form <|name|> are special."""
    tokenizer, every_id = byte_level(ids, merges, splitting), ids | added
    marked = {token for token in every_id if token.startswith("<|") and token.endswith("|>")}
    extras = sorted(marked | added.keys(), key=every_id.__getitem__)  # each new one takes the next id
    tokenizer.add_tokens([AddedToken(token, special=token in marked, normalized=False) for token in extras])
    compiled = tokenizer.compile()
    if misplaced := [token for token in extras if compiled.token_to_id(token) != every_id[token]]:
        raise ValueError(f"the ids before that of {misplaced[0]} have a gap")
    return tokenizer.to_str()
