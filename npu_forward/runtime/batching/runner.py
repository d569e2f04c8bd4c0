"""Numbered jobs on a batcher. `Engine` drives one directly, and the server drives one in its engine process."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import TYPE_CHECKING

from npu_forward.runtime.batching.batcher import Batcher
from npu_forward.runtime.batching.sequence import Constraint, TokenSequence
from npu_forward.runtime.jobs import Grammar, Job, Orders, Progress
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.chat_encoder import ChatEncoder
from npu_forward.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from npu_forward.runtime.batching.grammar import Grammars

_SECONDS_TO_WAIT_FOR_A_GRAMMAR = 0.002


class JobRunner:
    """Call it only during a turn on the device."""

    def __init__(self, batcher: Batcher, assets: TextAssets) -> None:
        self.batcher, self.assets = batcher, assets
        self.lease = batcher.forward.lease
        self.sequences: dict[int, TokenSequence] = {}  # by job, until its end has been reported
        self.compiling: dict[int, tuple[Job, Future[Constraint]]] = {}
        self._failures: dict[int, Exception] = {}
        self._reported: set[int] = set()  # jobs that have had their first report
        self._compiler = ThreadPoolExecutor(1)

    @property
    def is_busy(self) -> bool:
        return self.batcher.is_busy or bool(self.compiling)

    def obey(self, orders: Orders[Job]) -> None:
        for number in orders.cancel:
            if number in self.compiling:
                self.compiling.pop(number)[1].cancel()
            if number in self.sequences:
                self.batcher.finish(self.sequences[number])
            self._forget(number)
        for number, job in orders.start.items():
            if job.grammar:
                self.compiling[number] = job, self._compiler.submit(self._constraint, job.grammar)
            else:
                self._start(number, job)

    def step(self) -> list[TokenSequence]:
        """Run one pass, and return the sequences that took part."""
        if self.compiling and not self.batcher.is_busy:
            _, oldest = next(iter(self.compiling.values()))
            wait([oldest], _SECONDS_TO_WAIT_FOR_A_GRAMMAR)
        for number in [number for number, (_, compiled) in self.compiling.items() if compiled.done()]:
            self._start(number, *self.compiling.pop(number))
        return self.batcher.step()

    def urgent(self) -> list[int]:
        """The jobs that have a first token or an ending to report."""
        return [*self._failures] + [
            number
            for number, sequence in self.sequences.items()
            if sequence.finish_reason or (sequence.unread and number not in self._reported)
        ]

    def take_news(self, numbers: Iterable[int]) -> dict[int, Progress | Exception]:
        """For those of the jobs that have any. A job is forgotten once its end has been taken."""
        news: dict[int, Progress | Exception] = {}
        for number in numbers:
            sequence = self.sequences.get(number)
            failure = sequence.error if sequence else self._failures.get(number)
            if failure:
                news[number] = failure
            elif sequence and (sequence.unread or sequence.finish_reason):
                news[number] = self._progress(number, sequence)
            if failure or (sequence and sequence.finish_reason):
                self._forget(number)
        return news

    def close(self) -> None:
        self._compiler.shutdown(wait=False, cancel_futures=True)
        self.batcher.close()
        if self.batcher.speculator:
            self.batcher.speculator.close()
        self.lease.close()

    def _start(self, number: int, job: Job, compiled: Future[Constraint] | None = None) -> None:
        try:
            self.sequences[number] = self.batcher.add(job, compiled.result() if compiled else None)
        except Exception as error:
            self._failures[number] = error

    def _progress(self, number: int, sequence: TokenSequence) -> Progress:
        tokens = list(sequence.unread)
        sequence.unread.clear()
        prompt_logprobs = [] if number in self._reported else sequence.prompt_logprobs
        self._reported.add(number)
        return Progress(tokens, sequence.finish_reason, prompt_logprobs, sequence.cached_tokens, sequence.timings)

    def _forget(self, number: int) -> None:
        self.sequences.pop(number, None)
        self._failures.pop(number, None)
        self._reported.discard(number)

    def _constraint(self, grammar: Grammar) -> Constraint:
        return self._grammars.constraint(grammar)

    @cached_property
    def _grammars(self) -> "Grammars":
        from npu_forward.runtime.batching.grammar import Grammars

        tokenizer = Tokenizer(self.assets)
        return Grammars(tokenizer, self.batcher.forward.vocabulary, ChatEncoder(tokenizer).end_tokens)
