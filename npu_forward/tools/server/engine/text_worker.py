"""The engine process's loop for a language model: take jobs, run a pass, report."""

import gc
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from npu_forward.errors import BatchCheckError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.batching.grammar import Grammars
from npu_forward.runtime.batching.sequence import Request, TokenSequence
from npu_forward.runtime.loading import open_batcher
from npu_forward.runtime.options import GenerationOptions, LoadOptions
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.chat_encoder import ChatEncoder
from npu_forward.runtime.text.tokenizer import Tokenizer
from npu_forward.tools.server.engine.messages import Cancel, Generate, Progress, Ready, Report, Status, Submit
from npu_forward.tools.server.failures import as_request_error

if TYPE_CHECKING:
    from npu_forward.tools.server.engine.process import Channel

_SECONDS_BETWEEN_STATUSES = 0.25
_SMOOTHING = 0.1


def _seconds_between_reports(answers: int) -> float:
    """A report wakes the HTTP process and each client, which take a core from the passes. So tokens go out in
    batches, at about a display's pace. A first token and an ending do not wait.
    """
    return min(0.03 + 0.01 * answers, 0.1)


@dataclass
class _Job:
    number: int
    is_watched: bool
    has_begun: bool = False  # its first token has come
    counted: int = 0  # of its tokens, in the status


class TextWorker:
    def __init__(self, pack: Pack, options: LoadOptions, channel: "Channel") -> None:
        self._pack, self._channel = pack, channel
        self._batcher = open_batcher(pack, options)
        self._jobs: dict[TokenSequence, _Job] = {}
        self._compiler = ThreadPoolExecutor(1)
        self._compiling: dict[int, tuple[Generate, Future[Request]]] = {}
        self._news: dict[int, Any] = {}
        self._counts = Status()
        self._reported = self._status_sent = 0.0
        first = self._batcher.add(Request([0], GenerationOptions(max_tokens=0)))
        with self._batcher.forward.launcher.unrecorded():  # so that no client waits for the weights to be read
            self._batcher.step()
        if first.error:
            raise first.error

    def run(self) -> None:
        forward = self._batcher.forward
        gc.freeze()  # a full collection would otherwise walk all of Numba between two tokens
        sizes = forward.context, forward.vocabulary
        self._channel.send(Ready(self._pack.folder, False, *sizes, self._status(), forward.is_sparse))
        while True:
            messages = self._channel.receive(0 if self._batcher.is_busy else 0.001 if self._compiling else None)
            for message in messages:
                self._obey(message)
            self._start_compiled()
            self._step()
            self._report(has_changed=bool(messages))

    def _obey(self, message: Submit | Cancel) -> None:
        if isinstance(message, Cancel):
            numbers = set(message.jobs)
            for number in numbers & self._compiling.keys():
                self._compiling.pop(number)[1].cancel()
            for sequence in [sequence for sequence, job in self._jobs.items() if job.number in numbers]:
                self._batcher.finish(sequence)
                del self._jobs[sequence]
            return
        for number, job in message.jobs.items():
            assert isinstance(job, Generate)
            if job.grammar:
                self._compiling[number] = job, self._compiler.submit(self._constrained, job.request, job.grammar)
            else:
                self._start(number, job)

    @cached_property
    def _grammars(self) -> Grammars:
        tokenizer = Tokenizer(TextAssets.of(self._pack))
        return Grammars(tokenizer, self._batcher.forward.vocabulary, ChatEncoder(tokenizer).end_tokens)

    def _constrained(self, request: Request, grammar: str) -> Request:
        return replace(request, constraint=self._grammars.constraint(grammar))

    def _start_compiled(self) -> None:
        for number in [number for number, (_, compiled) in self._compiling.items() if compiled.done()]:
            self._start(number, *self._compiling.pop(number))

    def _start(self, number: int, job: Generate, compiled: Future[Request] | None = None) -> None:
        try:
            sequence = self._batcher.add(compiled.result() if compiled else job.request)
            self._jobs[sequence] = _Job(number, job.is_watched)
        except Exception as error:
            self._news[number] = as_request_error(error)

    def _step(self) -> None:
        counts, started = self._counts, time.perf_counter()
        sequences = self._batcher.step()
        milliseconds = (time.perf_counter() - started) * 1e3
        if not sequences:
            return
        counts.passes += 1
        if all(sequence.generated > self._jobs[sequence].counted > 0 for sequence in sequences):
            before = counts.decode_ms.get(len(sequences), milliseconds)
            counts.decode_ms[len(sequences)] = before + _SMOOTHING * (milliseconds - before)
        for sequence in sequences:
            self._note(sequence, self._jobs[sequence])

    def _note(self, sequence: TokenSequence, job: _Job) -> None:
        counts = self._counts
        counts.generated_tokens += sequence.generated - job.counted
        job.counted = sequence.generated
        if sequence.error:
            counts.batch_check_mismatches += isinstance(sequence.error, BatchCheckError)
            self._news[job.number] = as_request_error(sequence.error)
        elif sequence.finish_reason or (sequence.generated and not job.has_begun):
            self._news[job.number] = self._progress(sequence, job)
        if sequence.finish_reason:
            del self._jobs[sequence]

    def _progress(self, sequence: TokenSequence, job: _Job) -> Progress:
        tokens, prompt_logprobs = list(sequence.unread), [] if job.has_begun else sequence.prompt_logprobs
        sequence.unread.clear()
        if not job.has_begun:
            self._counts.prompt_tokens += len(sequence.request.prompt)
            self._counts.cached_tokens += sequence.cached_tokens
        job.has_begun = True
        totals = sequence.cached_tokens, sequence.generated, sequence.timings
        return Progress(tokens, sequence.finish_reason, prompt_logprobs, *totals)

    def _report(self, has_changed: bool) -> None:
        now = time.perf_counter()
        wants_status = has_changed or bool(self._news) or now - self._status_sent > _SECONDS_BETWEEN_STATUSES
        if not wants_status and now - self._reported < _seconds_between_reports(len(self._jobs)):
            return
        for sequence, job in self._jobs.items():
            if job.is_watched and sequence.unread:
                self._news[job.number] = self._progress(sequence, job)
        if self._news or wants_status:
            self._channel.send(Report(self._news, self._status() if wants_status else None))
            self._news, self._reported = {}, now
            self._status_sent = now if wants_status else self._status_sent

    def _status(self) -> Status:
        batcher, pool = self._batcher, self._batcher.forward.pool
        return replace(
            self._counts,
            launcher=batcher.forward.launcher.describe(),
            running=len(batcher.running),
            waiting=len(batcher.waiting) + len(self._compiling),
            pool_pages=pool.pages,
            used_pages=pool.pages - pool.free,
            cached_pages=batcher.prefix_cache.pages,
            page_bytes=pool.page_bytes,
            preemptions=batcher.preemptions,
        )
