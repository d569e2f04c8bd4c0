"""The engine process's loop for a language model: take jobs, run a pass, report."""

import gc
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakKeyDictionary

from npu_forward.errors import BatchCheckError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.batching.sequence import TokenSequence
from npu_forward.runtime.jobs import Job
from npu_forward.runtime.loading import open_runner
from npu_forward.runtime.options import GenerationOptions, LoadOptions
from npu_forward.runtime.tasks import Task
from npu_forward.tools.server.engine.messages import Ready, Report, Status, receive_work
from npu_forward.tools.server.failures import as_request_error

_SECONDS_BETWEEN_STATUSES = 0.25
_SMOOTHING = 0.1


def _seconds_between_reports(answers: int) -> float:
    """A report wakes the HTTP process and each client, which take a core from the passes. So tokens go out in
    batches, at about a display's pace. A first token and an ending do not wait.
    """
    return min(0.03 + 0.01 * answers, 0.1)


class TextWorker:
    def __init__(self, pack: Pack, options: LoadOptions, connection: Connection) -> None:
        self._pack, self._connection = pack, connection
        self._runner = open_runner(pack, options)
        self._counts = Status()
        self._counted: WeakKeyDictionary[TokenSequence, int] = WeakKeyDictionary()  # its tokens that are in the counts
        self._reported = self._status_sent = 0.0
        first = self._runner.batcher.add(Job([0], GenerationOptions(max_tokens=0)))
        with self._runner.lease.launcher.unrecorded():  # so that no client waits for the weights to be read
            self._runner.step()
        if first.error:
            raise first.error

    def run(self) -> None:
        runner = self._runner
        gc.freeze()  # a full collection would otherwise walk all of Numba between two tokens
        limits = runner.batcher.forward.limits
        self._connection.send(Ready(self._pack.folder, Task.GENERATE, self._status(), runner.assets, limits))
        while True:
            messages = receive_work(self._connection, waits=not runner.is_busy)
            with runner.lease.device.turns.take():
                for orders in messages:
                    runner.obey(orders)
                self._step()
                self._report(has_changed=bool(messages))

    def _step(self) -> None:
        counts, started = self._counts, time.perf_counter()
        sequences = self._runner.step()
        milliseconds = (time.perf_counter() - started) * 1e3
        if not sequences:
            return
        counts.passes += 1
        if all(map(self._has_decoded, sequences)):
            before = counts.decode_ms.get(len(sequences), milliseconds)
            counts.decode_ms[len(sequences)] = before + _SMOOTHING * (milliseconds - before)
        for sequence in sequences:
            self._count(sequence)

    def _has_decoded(self, sequence: TokenSequence) -> bool:
        """Whether the last pass gave it a token, and not its first."""
        before = self._counted.get(sequence, 0)
        return before > 0 and sequence.generated > before

    def _count(self, sequence: TokenSequence) -> None:
        counts = self._counts
        if isinstance(sequence.error, BatchCheckError):
            counts.batch_check_mismatches += 1
        has_read_its_prompt = sequence.generated or (sequence.finish_reason and not sequence.error)
        if not has_read_its_prompt:
            return
        if sequence not in self._counted:
            counts.prompt_tokens += len(sequence.job.prompt)
            counts.cached_tokens += sequence.cached_tokens
        counts.generated_tokens += sequence.generated - self._counted.get(sequence, 0)
        self._counted[sequence] = sequence.generated

    def _report(self, has_changed: bool) -> None:
        runner, now = self._runner, time.perf_counter()
        urgent = runner.urgent()
        wants_status = has_changed or bool(urgent) or now - self._status_sent > _SECONDS_BETWEEN_STATUSES
        if not wants_status and now - self._reported < _seconds_between_reports(len(runner.sequences)):
            return
        watched = [number for number, sequence in runner.sequences.items() if sequence.job.is_watched]
        news: dict[int, Any] = runner.take_news([*urgent, *watched])
        news |= {number: as_request_error(each) for number, each in news.items() if isinstance(each, Exception)}
        if news or wants_status:
            self._connection.send(Report(news, self._status() if wants_status else None))
            self._reported = now
        if wants_status:
            self._status_sent = now

    def _status(self) -> Status:
        batcher = self._runner.batcher
        pool = batcher.forward.pool
        return replace(
            self._counts,
            launcher=self._runner.lease.describe(),
            running=len(batcher.running),
            waiting=len(batcher.waiting) + len(self._runner.compiling),
            pool_pages=pool.pages,
            used_pages=pool.used,
            cached_pages=batcher.prefix_cache.pages,
            page_bytes=pool.page_bytes,
            preemptions=batcher.preemptions,
        )
