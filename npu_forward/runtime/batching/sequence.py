"""One job on its way through the engine, in token ids."""

import time
from collections import deque
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from npu_forward.runtime.batching.repetition import only_repeats
from npu_forward.runtime.cache.eviction import Eviction, Evictor
from npu_forward.runtime.cache.pages import SequenceCache
from npu_forward.runtime.cache.prefixes import Chain
from npu_forward.runtime.cache.sparse_prefill import prefix_labels, sparse_end
from npu_forward.runtime.jobs import FinishReason, Job, Token
from npu_forward.runtime.sampling import Logprobs, Sampler, logprobs_of


class Constraint(Protocol):
    """A grammar, as the sampler sees it."""

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logits of the tokens that cannot come next to -inf."""

    def accept(self, token: int) -> bool:
        """Take the chosen token, and say whether the answer must end with it."""


class TokenSequence:
    """New tokens arrive in `unread`. Once `finish_reason` is set, no more will."""

    def __init__(
        self,
        job: Job,
        cache: SequenceCache,
        context: int,
        eviction: Eviction | None = None,
        sparse: bool = False,
        constraint: Constraint | None = None,
    ) -> None:
        self.job, self.cache = job, cache
        self._constraint = constraint
        self._end_tokens = job.end_tokens | set(job.options.stop_token_ids)
        self.tokens = list(job.prompt)
        self.unread: deque[Token] = deque()
        self.prompt_logprobs: list[Logprobs] = []  # from the second token on
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.cached_tokens = 0  # of the prompt, that the prefix cache supplied
        self.chain: Chain = []
        self.sampler = Sampler(job.options, job.prompt, job.choice)
        limit = job.options.max_tokens
        self.max_length = context if limit is None else min(context, len(self.tokens) + limit)
        self.evictor = None
        if eviction and self.max_length > eviction.most_slots:
            self.evictor = Evictor(eviction, len(self.tokens), cache.layers)
        self.sparse_end = sparse_end(len(self.tokens)) if sparse else 0
        self._sparse_labels = prefix_labels(self.tokens, self.sparse_end)
        self.started = self.prompt_done = self.last_token_at = time.perf_counter()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def pending(self) -> int:
        """Tokens that have yet to go through the model."""
        return len(self.tokens) - self.cache.position

    @property
    def ready_rows(self) -> int:
        """The pending tokens that one chunk may take."""
        if not self.evictor:
            return self.pending
        position = self.cache.position
        return min(self.pending, self.evictor.next_stop(position) - position)

    @property
    def pages_needed(self) -> int:
        """The further pages that its pending tokens will take. With eviction, the cache stops growing at its peak."""
        new_slots = self.pending
        if self.evictor:
            new_slots = min(new_slots, self.evictor.peak_slots - self.cache.slots)
        return self.cache.pages_needed(new_slots)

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
        if self.job.prompt_logprobs and not self.generated:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1

    @property
    def timings(self) -> dict[str, float]:
        prompt, predicted = self.prompt_done - self.started, self.last_token_at - self.prompt_done
        return {"prompt_ms": prompt * 1e3, "predicted_ms": predicted * 1e3}

    def take(self, logits: NDArray[np.float32]) -> None:
        """Score a prompt token or draw a new one, from the logits at `first_wanted`, which may be overwritten."""
        job, position = self.job, self.first_wanted + 1
        if position < len(self.tokens):
            self.prompt_logprobs.append(logprobs_of(logits, self.tokens[position], job.logprobs or 0))
            return
        self.last_token_at = time.perf_counter()
        if not self.generated:
            self.prompt_done = self.last_token_at
        if position < self.max_length:
            self._generate(logits)
        if len(self.tokens) >= self.max_length:
            self.finish_reason = self.finish_reason or "length"

    def _generate(self, logits: NDArray[np.float32]) -> None:
        job = self.job
        adjusted = logits if job.logprobs is None else logits.copy()
        self.sampler.adjust(adjusted)
        if self._constraint:
            self._constraint.mask(adjusted)
        if self.generated < job.options.min_tokens:
            self._put_off_ending(adjusted)
        token = self.sampler.choose(adjusted, len(self.tokens))
        self.sampler.accept(token)
        self.tokens.append(token)
        is_end = token in (job.options.stop_token_ids if job.options.ignore_eos else self._end_tokens)
        logprobs = None if job.logprobs is None else logprobs_of(logits, token, job.logprobs)
        self.unread.append(Token(token, logprobs, is_end))
        if is_end or (self._constraint and self._constraint.accept(token)):
            self.finish_reason = "stop"
        elif self._is_uncapped and only_repeats(self.tokens, self.generated):
            self.finish_reason = "repetition"

    @property
    def _is_uncapped(self) -> bool:
        options = self.job.options
        return options.max_tokens is None and not options.ignore_eos and self.generated > options.min_tokens

    def _put_off_ending(self, logits: NDArray[np.float32]) -> None:
        """Forbid the end tokens, unless a grammar has left nothing else."""
        ends = [token for token in self._end_tokens if token < len(logits)]
        kept = logits[ends]
        logits[ends] = -np.inf
        if logits.max() == -np.inf:
            logits[ends] = kept
