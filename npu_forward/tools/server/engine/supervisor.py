"""Keeps an engine process running, passes it jobs, and hands their news to the requests that wait for them."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from npu_forward.errors import ForwardError
from npu_forward.log import logger
from npu_forward.runtime.jobs import Orders
from npu_forward.tools.server.engine.link import Link
from npu_forward.tools.server.engine.messages import Load, Ready, Report, Status, is_last
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.options import MAX_PLACES

_LONGEST_PAUSE_SECONDS = 30  # between attempts to restart


class Inbox:
    """News of one request's jobs. It never makes the engine wait, however slowly it is read."""

    def __init__(self, answers: int) -> None:
        self.answers = answers  # that are unfinished
        self._reports: list[dict[int, Any]] = []
        self._failure: RequestError | None = None
        self._awake = asyncio.Event()

    def put(self, number: int, news: Any) -> None:
        if isinstance(news, RequestError):
            self.fail(news)
        else:
            self._reports.append({number: news})
            self.wake()

    def fail(self, failure: RequestError) -> None:
        self._failure = self._failure or failure
        self.wake()

    def wake(self) -> None:
        self._awake.set()

    async def take(self) -> list[dict[int, Any]]:
        """Waits to be woken. Each report has news by job, and they are in order."""
        await self._awake.wait()
        self._awake.clear()
        if self._failure:
            raise self._failure
        reports, self._reports = self._reports, []
        return reports


class Supervisor:
    loaded: Ready  # of the engine that is running, or that ran last

    def __init__(self, load: Load) -> None:
        """The engine starts to load at once."""
        self._load = load
        self._link = Link(load, self._deliver)
        self._inboxes: set[Inbox] = set()
        self._jobs: dict[int, Inbox] = {}  # the unfinished ones
        self.is_up = False
        self.restart_problem: str | None = None
        self.status = Status()
        self.restarts = 0

    async def wait_until_ready(self) -> None:
        greeting = await self._link.wait_for_greeting()
        if not isinstance(greeting, Ready):
            status = await self.stop()
            raise ForwardError(greeting.reason if greeting else f"the engine died while loading (status {status})")
        self._load = self._load._replace(model=str(greeting.pack))  # a restart must not import a newer revision
        self.loaded, self.status, self.is_up, self.restart_problem = greeting, greeting.status, True, None

    async def keep_alive(self) -> None:
        while True:
            fate = await self._link.wait_for_failure()
            self.is_up = False
            self.fail_all(self.unavailable())
            logger().error(f"the engine process {fate} (status {await self.stop()}); restarting it")
            self.restarts += 1
            await self._restart()
            logger().info("the engine is running again")

    async def stop(self) -> int:
        """End the engine process, and return its exit status."""
        was_up, self.is_up = self.is_up, False
        self.status = replace(self.status, running=0, waiting=0, used_pages=0, cached_pages=0)
        return await self._link.close(lets_it_tidy=was_up)  # one that is still loading reads no messages

    def unavailable(self) -> RequestError:
        if self.restart_problem:
            return RequestError(503, f"the engine cannot be restarted: {self.restart_problem}", "engine_unavailable")
        return RequestError(503, "the engine stopped and is being restarted; try again shortly", "engine_unavailable")

    def check_room(self, answers: int, limit: int) -> None:
        if not self.is_up:
            raise self.unavailable()
        wanted = [answers, *(inbox.answers for inbox in self._inboxes)]
        if sum(min(each, MAX_PLACES) for each in wanted) > limit:
            raise RequestError(429, f"the queue of {limit} is full; try again shortly", "queue_full")

    @contextmanager
    def open_inbox(self, answers: int, limit: int) -> Iterator[Inbox]:
        """Whichever of its jobs are unfinished on leaving are cancelled."""
        self.check_room(answers, limit)
        inbox = Inbox(answers)
        self._inboxes.add(inbox)
        try:
            yield inbox
        finally:
            self._inboxes.remove(inbox)
            self.send(inbox, Orders({}, [number for number, its in self._jobs.items() if its is inbox]))

    def send(self, inbox: Inbox, orders: Orders[Any]) -> None:
        cancelled = [number for number in orders.cancel if self._jobs.pop(number, None)]
        self._jobs |= dict.fromkeys(orders.start, inbox)
        if self.is_up and (orders.start or cancelled):
            self._link.send(Orders(orders.start, cancelled))

    def fail_all(self, failure: RequestError) -> None:
        for inbox in self._inboxes:
            inbox.fail(failure)

    async def _restart(self) -> None:
        for attempt in itertools.count():
            try:
                self._link = Link(self._load, self._deliver)
                await self.wait_until_ready()
                return
            except (ForwardError, OSError) as error:
                self.restart_problem = str(error)
                logger().error(f"cannot restart the engine: {error}")
                await asyncio.sleep(min(2**attempt, _LONGEST_PAUSE_SECONDS))

    def _deliver(self, report: Report) -> None:
        self.status = report.status or self.status
        for number, news in report.news.items():
            if inbox := self._jobs.get(number):
                inbox.put(number, news)
                if is_last(news):
                    del self._jobs[number]
                    inbox.answers = max(inbox.answers - 1, 0)
