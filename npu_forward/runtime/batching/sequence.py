"""One request on its way through the engine, in token ids."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from npu_forward.runtime.cache.eviction import Eviction, Evictor
from npu_forward.runtime.cache.pages import SequenceCache
from npu_forward.runtime.cache.prefixes import Chain
from npu_forward.runtime.cache.sparse_prefill import prefix_labels, sparse_end
from npu_forward.runtime.options import GenerationOptions
from npu_forward.runtime.sampling import Logprobs, Sampler, logprobs_of

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Constraint(Protocol):
    """A grammar, as the sampler sees it."""

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logits of the tokens that cannot come next to -inf."""

    def accept(self, token: int) -> bool:
        """Take the chosen token, and say whether the answer must end with it."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    options: GenerationOptions = field(default_factory=GenerationOptions)  # its stop strings are for the text layer
    end_tokens: frozenset[int] = frozenset()
    choice: int = 0  # which of several answers to one prompt this is
    logprobs: int | None = None  # report each token's, and this many alternatives
    prompt_logprobs: bool = False  # do so for the prompt too
    constraint: Constraint | None = None


class Token(NamedTuple):
    id: int
    logprobs: Logprobs | None
    is_end: bool  # an end token that ended the answer, and is no part of its text


class TokenSequence:
    """New tokens arrive in `unread`. Once `finish_reason` is set, no more will."""

    def __init__(
        self,
        request: Request,
        cache: SequenceCache,
        context: int,
        eviction: Eviction | None = None,
        sparse: bool = False,
    ) -> None:
        self.request, self.cache = request, cache
        self.tokens = list(request.prompt)
        self.unread: deque[Token] = deque()
        self.prompt_logprobs: list[Logprobs] = []  # from the second token on
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.cached_tokens = 0  # of the prompt, that the prefix cache supplied
        self.chain: Chain = []
        self.sampler = Sampler(request.options, request.prompt, request.choice)
        limit = request.options.max_tokens
        self.max_length = context if limit is None else min(context, len(self.tokens) + limit)
        self.evictor = None
        if eviction and self.max_length > eviction.most_slots:
            self.evictor = Evictor(eviction, len(self.tokens), cache.layers)
        self.sparse_end = sparse_end(len(self.tokens)) if sparse else 0
        self._sparse_labels = prefix_labels(self.tokens, self.sparse_end)
        self.started = self.prompt_done = self.last_token_at = time.perf_counter()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def pending(self) -> int:
        """Tokens that have yet to go through the model."""
        return len(self.tokens) - self.cache.position

    @property
    def ready_rows(self) -> int:
        """The pending tokens that one chunk may take."""
        position = self.cache.position
        return min(self.pending, self.evictor.next_stop(position) - position) if self.evictor else self.pending

    @property
    def pages_needed(self) -> int:
        """For every pending token."""
        room = self.evictor.peak_slots - self.cache.slots if self.evictor else self.pending
        return self.cache.pages_needed(min(self.pending, room))

    @property
    def prefix_labels(self) -> list[int]:
        """What the prefix cache knows the tokens by."""
        return self._sparse_labels + self.tokens[self.sparse_end :] if self.sparse_end else self.tokens

    @property
    def first_computed(self) -> int:
        """The first position that the prefix cache cannot supply, because its logits or its scores are needed."""
        return min(self.first_wanted, self.evictor.first_scoring) if self.evictor else self.first_wanted

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed."""
        if self.request.prompt_logprobs and not self.generated:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1

    @property
    def timings(self) -> dict[str, float]:
        prompt, predicted = self.prompt_done - self.started, self.last_token_at - self.prompt_done
        return {"prompt_ms": prompt * 1e3, "predicted_ms": predicted * 1e3}

    def take(self, logits: NDArray[np.float32]) -> None:
        """Use, and spoil, the logits at position `first_wanted`."""
        request, position = self.request, self.first_wanted + 1
        if position < len(self.tokens):
            self.prompt_logprobs.append(logprobs_of(logits, self.tokens[position], request.logprobs or 0))
            return
        self.last_token_at = time.perf_counter()
        if not self.generated:
            self.prompt_done = self.last_token_at
        if position < self.max_length:
            self._generate(logits)
        if len(self.tokens) >= self.max_length:
            self.finish_reason = self.finish_reason or "length"

    def _generate(self, logits: NDArray[np.float32]) -> None:
        request = self.request
        adjusted = logits if request.logprobs is None else logits.copy()
        self.sampler.adjust(adjusted)
        if request.constraint:
            request.constraint.mask(adjusted)
        token = self.sampler.choose(adjusted, len(self.tokens))
        self.sampler.accept(token)
        self.tokens.append(token)
        is_end = token in request.end_tokens and not request.options.ignore_eos
        logprobs = None if request.logprobs is None else logprobs_of(logits, token, request.logprobs)
        self.unread.append(Token(token, logprobs, is_end))
        if is_end or (request.constraint and request.constraint.accept(token)):
            self.finish_reason = "stop"
