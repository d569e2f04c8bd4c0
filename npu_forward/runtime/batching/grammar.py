"""Holds an answer to a grammar, with llguidance."""

import re
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.runtime.jobs import Grammar
from npu_forward.runtime.text.matchers import new_matcher, reason_of
from npu_forward.runtime.text.tokenizer import Tokenizer

# A mask has a bit for each token. For each value of one of its bytes, `_CEILINGS` has the most that the eight logits
# may be: infinity or minus infinity. Taking a minimum is faster than a masked store, which branches on every bit.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


def _problem(matcher: LLMatcher) -> InputError:
    return InputError(f"the schema cannot be enforced: {reason_of(matcher)}")


def _json_in(written: str) -> str:
    """The JSON that a message has begun, without any words or code fence before it."""
    if written.lstrip().startswith('"'):
        return written.lstrip()
    opening = re.search(r"[{\[]", written)
    return written[opening.start() :] if opening else ""


class GrammarConstraint:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: NDArray[np.float32]) -> None:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _problem(self._matcher)
        ceilings = _CEILINGS.take(allowed, axis=0).ravel()
        np.minimum(logits, ceilings[: len(logits)], out=logits)

    def accept(self, token: int) -> bool:
        if not self._matcher.consume_token(token):
            raise _problem(self._matcher)
        return self._matcher.is_stopped()


class _TokenSource:
    """A vocabulary as llguidance takes it. It cannot read the tokenizer.json that tokenizers 1 writes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_token: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, end_token
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = sorted(tokenizer.control)  # which no text in a grammar matches

    def __call__(self, text: str) -> list[int]:
        """The tokens of text that the grammar forces in mid-answer."""
        ids = self._tokenizer.encode_literally(text)
        if b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        # SentencePiece has put a space before the text. After a line break, which is then taken off, it does not.
        return self._tokenizer.encode_literally(f"\n{text}")[len(self._tokenizer.encode_literally("\n")) :]


class Grammars:
    """Compiles Lark grammars for one vocabulary. That releases the GIL, so it can go on beside the passes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: frozenset[int]) -> None:
        """`vocabulary` is the model's, which may be larger or smaller than the tokenizer's."""
        ends = sorted(end_tokens) or [0]
        self._source = _TokenSource(tokenizer, max(vocabulary, tokenizer.size), ends[0])
        self._tokens = LLTokenizer(TokenizerWrapper(self._source), eos_token=ends)
        self._compiled = lru_cache(maxsize=16)(self._compile)  # an agent sends the same tools on every turn

    def constraint(self, grammar: Grammar) -> GrammarConstraint:
        matcher = self._compiled(grammar.lark).deep_copy()
        begun = _json_in(grammar.written)
        if begun and not matcher.consume_tokens(self._source(begun)):
            raise InputError("the assistant's last message is not the beginning of an answer that fits the schema")
        return GrammarConstraint(matcher)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = new_matcher(self._tokens, grammar)
        if matcher.is_error():
            raise _problem(matcher)
        return matcher
