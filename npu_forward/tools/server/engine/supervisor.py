"""The HTTP process's side of the engine process: starts it, passes it jobs, and restarts it when it dies."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from npu_forward.errors import ForwardError
from npu_forward.log import logger
from npu_forward.tools.server.engine.messages import (
    Cancel,
    Generate,
    Load,
    LoadFailed,
    Ready,
    Report,
    Status,
    Submit,
    Transcribe,
    frame,
    is_last,
    take_messages,
)
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.options import API_KEY_VARIABLE

_LONGEST_PAUSE_SECONDS = 30  # between attempts to restart
_EXIT_SECONDS = 3


def _restarting() -> RequestError:
    return RequestError(503, "the engine stopped and is being restarted; try again shortly", "engine_unavailable")


class Inbox:
    """News of one request's jobs. It never makes the engine wait, however slowly it is read."""

    def __init__(self, numbers: list[int]) -> None:
        self.numbers = numbers
        self._news: list[tuple[int, Any]] = []
        self._failure: RequestError | None = None
        self._awake = asyncio.Event()

    def put(self, number: int, news: Any) -> None:
        if isinstance(news, RequestError):
            self.fail(news)
        else:
            self._news.append((number - self.numbers[0], news))
            self.wake()

    def fail(self, failure: RequestError) -> None:
        self._failure = self._failure or failure
        self.wake()

    def wake(self) -> None:
        self._awake.set()

    async def take(self) -> list[tuple[int, Any]]:
        """Waits to be woken. Each piece of news comes with its job's place in the request."""
        await self._awake.wait()
        self._awake.clear()
        if self._failure:
            raise self._failure
        news, self._news = self._news, []
        return news


class _Link(asyncio.Protocol):
    """One engine process, for as long as it lives."""

    def __init__(self, supervisor: "Supervisor", process: subprocess.Popen[bytes]) -> None:
        self._supervisor, self.process = supervisor, process
        self._received = bytearray()
        self.greeting: asyncio.Future[Ready | LoadFailed | None] = asyncio.get_running_loop().create_future()
        self.lost = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._received += data
        for message in take_messages(self._received):
            if isinstance(message, Report):
                self._supervisor.deliver(message)
            elif not self.greeting.done():
                self.greeting.set_result(message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.greeting.done():
            self.greeting.set_result(None)
        self.lost.set()


class Supervisor:
    def __init__(self, load: Load) -> None:
        self._load = load
        self._link: _Link | None = None
        self._transport: asyncio.Transport | None = None
        self._inboxes: dict[int, Inbox] = {}  # by unfinished job
        self._numbers = itertools.count()
        self.is_up = False
        self.status = Status()
        self.restarts = 0

    async def spawn(self) -> None:
        """Must run on the main thread: the kernel kills the engine when the thread that started it ends."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "npu_forward.tools.server.engine.process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), API_KEY_VARIABLE: ""},
                process_group=0,  # Ctrl-C is for the server, which lets running requests finish
            )
        self._link = link = _Link(self, process)
        self._transport, _ = await asyncio.get_running_loop().create_connection(lambda: link, sock=ours)
        self._send(self._load)

    async def wait_until_ready(self) -> Ready:
        assert self._link
        greeting = await self._link.greeting
        if not isinstance(greeting, Ready):
            status = await self.stop()
            raise ForwardError(greeting.reason if greeting else f"the engine died while loading (status {status})")
        self._load = self._load._replace(model=str(greeting.pack))  # a restart must not import a newer revision
        self.is_up, self.status = True, greeting.status
        return greeting

    async def keep_alive(self) -> None:
        while self._link:
            await self._link.lost.wait()
            self.fail_all(_restarting())
            logger().error(f"the engine process died (status {await self.stop()}); restarting it")
            self.restarts += 1
            for attempt in itertools.count():
                try:
                    await self.spawn()
                    await self.wait_until_ready()
                    break
                except (ForwardError, OSError) as error:
                    logger().error(f"cannot restart the engine: {error}")
                    await asyncio.sleep(min(2**attempt, _LONGEST_PAUSE_SECONDS))
            logger().info("the engine is running again")

    async def stop(self) -> int | None:
        """End the engine process, and return its exit status."""
        was_up, self.is_up = self.is_up, False
        self.status = replace(self.status, running=0, waiting=0, used_pages=0, cached_pages=0)
        if self._transport:
            self._transport.abort()
        if not self._link:
            return None
        process = self._link.process
        if was_up or self._link.lost.is_set():  # one that is still loading would not notice the socket
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, _EXIT_SECONDS)
        process.kill()
        return await asyncio.to_thread(process.wait)

    def check_room(self, jobs: int, limit: int) -> None:
        if not self.is_up:
            raise _restarting()
        if jobs > limit:
            raise RequestError(400, f"the request asks for {jobs} answers, but the queue holds {limit}", field="n")
        if len(self._inboxes) + jobs > limit:
            raise RequestError(429, f"the queue of {limit} is full; try again shortly", "queue_full")

    @contextmanager
    def submit(self, jobs: Sequence[Generate | Transcribe], limit: int) -> Iterator[Inbox]:
        """Whatever is unfinished on leaving is cancelled."""
        self.check_room(len(jobs), limit)
        inbox = Inbox([next(self._numbers) for _ in jobs])
        self._send(Submit(dict(zip(inbox.numbers, jobs, strict=True))))
        self._inboxes |= dict.fromkeys(inbox.numbers, inbox)
        try:
            yield inbox
        finally:
            self.cancel(inbox.numbers)

    def cancel(self, numbers: Sequence[int]) -> None:
        if unfinished := [number for number in numbers if self._inboxes.pop(number, None)]:
            self._send(Cancel(unfinished))

    def deliver(self, report: Report) -> None:
        self.status = report.status or self.status
        for number, news in report.news.items():
            if inbox := self._inboxes.get(number):
                inbox.put(number, news)
                if is_last(news):
                    del self._inboxes[number]

    def fail_all(self, failure: RequestError) -> None:
        for inbox in self._inboxes.values():
            inbox.fail(failure)
        self.cancel(list(self._inboxes))

    def _send(self, message: Any) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(frame(message))
