"""Holds an answer to a grammar, with llguidance."""

import re
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.runtime.text.tokenizer import Tokenizer

# For each byte of a mask, the most that its eight logits may be. A masked store would branch on every bit.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


def _problem(matcher: LLMatcher) -> InputError:
    """The first line of llguidance's error, without its place in a grammar that the user has never seen."""
    reason = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
    return InputError(f"the schema cannot be enforced: {reason}")


class GrammarConstraint:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: NDArray[np.float32]) -> None:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _problem(self._matcher)
        np.minimum(logits, _CEILINGS.take(allowed, axis=0).ravel()[: len(logits)], out=logits)

    def accept(self, token: int) -> bool:
        if not self._matcher.consume_token(token):
            raise _problem(self._matcher)
        return self._matcher.is_stopped()


class Grammars:
    """Compiles Lark grammars for one vocabulary. That releases the GIL, so it can go on beside the passes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        """`vocabulary` is the model's, which may be larger or smaller than the tokenizer's."""
        size, ends = max(vocabulary, tokenizer.backend.get_vocab_size()), sorted(tokenizer.end_tokens)
        try:
            self._tokens = LLTokenizer(tokenizer.source, n_vocab=size, eos_token=ends or None)
        except ValueError as error:
            raise InputError(f"schemas and logprobs do not work with this model's tokenizer: {error}") from None
        self._compiled = lru_cache(maxsize=16)(self._compile)  # an agent sends the same tools on every turn

    def constraint(self, grammar: str) -> GrammarConstraint:
        return GrammarConstraint(self._compiled(grammar).deep_copy())

    def token_bytes(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise _problem(matcher)
        return matcher
