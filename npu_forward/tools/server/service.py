"""What every endpoint shares: the model, the queue, and the running of a request to its end."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from starlette.types import Receive

from npu_forward.runtime.generation.events import Event
from npu_forward.runtime.generation.generation import Generation
from npu_forward.runtime.generation.preparer import Preparer
from npu_forward.runtime.jobs import Orders
from npu_forward.runtime.tasks import Task
from npu_forward.tools.server.engine.messages import Ready, Transcribe
from npu_forward.tools.server.engine.supervisor import Inbox, Supervisor
from npu_forward.tools.server.failures import RequestError, hung_up
from npu_forward.tools.server.metrics import Metrics
from npu_forward.tools.server.options import MAX_TRANSCRIPTIONS, ServeOptions

_SECONDS_BETWEEN_WAKINGS = 1
_PREPARING_THREADS = 32  # so many that a few slow requests leave threads for the others
_QUEUE_LIMITS = {Task.TRANSCRIBE: MAX_TRANSCRIPTIONS}


async def _watch_client(receive: Receive, inbox: Inbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    inbox.fail(hung_up())


async def _keep_waking(inbox: Inbox) -> None:
    while True:
        await asyncio.sleep(_SECONDS_BETWEEN_WAKINGS)
        inbox.wake()


class Service:
    def __init__(self, name: str, supervisor: Supervisor, options: ServeOptions) -> None:
        self.name, self.supervisor, self._options = name, supervisor, options
        self.started = int(time.time())
        self.metrics = Metrics(supervisor)
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS)
        self._transcriptions = itertools.count()
        self._preparer: Preparer | None = None
        self._prepared_for: Ready | None = None
        if supervisor.loaded.assets:
            _ = self.preparer.end_tokens  # so that no client waits for the tokenizer to load

    @property
    def context(self) -> int | None:
        limits = self.supervisor.loaded.limits
        return limits.context if limits else None

    @property
    def preparer(self) -> Preparer:
        """For the model that the engine has now. A restart may have found its pack imported anew."""
        loaded = self.supervisor.loaded
        if self._preparer is None or self._prepared_for is not loaded:
            assert loaded.assets and loaded.limits
            self._preparer, self._prepared_for = Preparer(loaded.assets, loaded.limits), loaded
        return self._preparer

    def admit(self, task: Task) -> None:
        """Refuse a request before its body is read, if the task is wrong or the queue is full."""
        if task is not self.supervisor.loaded.task:
            raise RequestError(400, self.supervisor.loaded.task.refusal(self.name, task))
        self.supervisor.check_room(1, self._queue_limit)

    def check_size(self, answers: int) -> None:
        if answers > (limit := self._queue_limit):
            raise RequestError(400, f"the request asks for {answers} answers, but the queue holds {limit}", field="n")

    async def in_thread[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    @contextmanager
    def open_inbox(self, answers: int, receive: Receive) -> Iterator[Inbox]:
        """The inbox fails when the client hangs up."""
        with self.supervisor.open_inbox(answers, self._queue_limit) as inbox:
            helpers = [asyncio.create_task(_watch_client(receive, inbox)), asyncio.create_task(_keep_waking(inbox))]
            try:
                yield inbox
            finally:
                for helper in helpers:
                    helper.cancel()

    async def follow(self, generation: Generation, inbox: Inbox) -> AsyncIterator[list[Event]]:
        """The events as they come, and an empty list now and then while none do."""
        submitted, waiting = time.perf_counter(), set(generation.answers)
        self.supervisor.send(inbox, generation.take_orders())
        while not generation.is_finished:
            events = [event for news in await inbox.take() for event in generation.read(news)]
            self.supervisor.send(inbox, generation.take_orders())
            for answer in [answer for answer in waiting if answer.has_reported]:
                waiting.remove(answer)
                self.metrics.first_token.observe(time.perf_counter() - submitted)
            yield events

    async def transcribe(self, job: Transcribe, receive: Receive) -> Any:
        number = next(self._transcriptions)
        with self.open_inbox(1, receive) as inbox:
            self.supervisor.send(inbox, Orders({number: job}, []))
            while not (reports := await inbox.take()):
                pass
        return reports[0][number]

    @property
    def _queue_limit(self) -> int:
        return min(self._options.max_queue, _QUEUE_LIMITS.get(self.supervisor.loaded.task, self._options.max_queue))
