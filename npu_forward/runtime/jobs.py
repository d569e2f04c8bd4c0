"""What generation asks of a batcher, and what it gets back. All of it is plain data, for the server's two processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from npu_forward.errors import ContextOverflowError, InputError
from npu_forward.runtime.options import GenerationOptions
from npu_forward.runtime.sampling import Logprobs

type FinishReason = Literal["stop", "length", "repetition", "cancelled", "error"]


class Grammar(NamedTuple):
    lark: str  # in llguidance's form
    written: str = ""  # the beginning of the answer, if the prompt ends with it


@dataclass(frozen=True)
class Job:
    """One answer, in token ids."""

    prompt: list[int]
    options: GenerationOptions = field(default_factory=GenerationOptions)  # its stop strings are for the text layer
    end_tokens: frozenset[int] = frozenset()
    choice: int = 0  # which of several answers to one prompt this is
    logprobs: int | None = None  # report each token's, and this many alternatives
    prompt_logprobs: bool = False  # do so for the prompt too
    grammar: Grammar | None = None
    is_watched: bool = True  # its tokens are wanted as they come, and not only at the end
    owner: int = 0  # the same for all the jobs of one request, which get one fair share between them


class Orders[Work](NamedTuple):
    """Each job has a number that is never used again. The work is a `Job`, or in the server also a transcription."""

    start: dict[int, Work]
    cancel: list[int]


class Token(NamedTuple):
    id: int
    logprobs: Logprobs | None
    is_end: bool  # an end token that ended the answer, and is no part of its text


class Progress(NamedTuple):
    """Of one job, since its last report."""

    tokens: list[Token]
    finish_reason: FinishReason | None
    prompt_logprobs: list[Logprobs]  # in the first report, from the second token on
    cached_tokens: int
    timings: dict[str, float]


class JobLimits(NamedTuple):
    """What a loaded model accepts."""

    context: int
    vocabulary: int
    is_causal: bool = True

    def check(self, job: Job) -> None:
        self.check_prompt(job.prompt)
        self._check_ids([*job.options.logit_bias, *job.options.stop_token_ids])
        if job.prompt_logprobs:
            self.require_causal("prompt logprobs")

    def check_prompt(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) > self.context:
            raise ContextOverflowError(len(prompt), self.context)
        self._check_ids(prompt)

    def require_causal(self, purpose: str) -> None:
        if not self.is_causal:
            raise InputError(f"sparse_prefill is not causal, so it cannot go with {purpose}")

    def _check_ids(self, ids: Sequence[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocabulary:
                raise InputError(f"token id {token} is out of range: the vocabulary has ids 0 to {self.vocabulary - 1}")
