"""One engine process, for as long as it lives, as the HTTP process sees it."""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

import psutil

from npu_forward.runtime.jobs import Orders
from npu_forward.tools.server.engine.messages import Load, LoadFailed, Ready, Report
from npu_forward.tools.server.options import API_KEY_VARIABLE

_EXIT_SECONDS = 3
# How long the engine may leave a message unanswered. A launch that hangs is given up after 10 s, and tried once more.
_SECONDS_WHILE_STOPPED, _SECONDS_WHILE_ASLEEP, _SECONDS_WHILE_BUSY = 5, 30, 600


class Link:
    def __init__(self, load: Load, deliver: Callable[[Report], None]) -> None:
        """Must be made on the main thread: the kernel kills the engine when the thread that started it ends."""
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), API_KEY_VARIABLE: ""},
                process_group=0,  # Ctrl-C is for the server, which lets running requests finish
            )
        self._deliver, self._loop = deliver, asyncio.get_running_loop()
        self._greeting: asyncio.Future[Ready | LoadFailed | None] = self._loop.create_future()
        self._is_lost = asyncio.Event()
        self._silent_seconds = 0
        # A connection blocks, so each direction has a thread, and an engine that has stalled cannot stall the server.
        self._sender = ThreadPoolExecutor(1)
        threading.Thread(target=self._receive, daemon=True).start()
        self.send(load)

    def send(self, message: Any) -> None:
        with suppress(RuntimeError):  # the link is closed
            self._sender.submit(self._connection.send, message)

    async def wait_for_greeting(self) -> Ready | LoadFailed | None:
        """None if the engine has died. Loading may take any time, but not while the process is stopped."""
        stopped_seconds = 0
        while not self._greeting.done():
            await asyncio.wait([self._greeting], timeout=1)
            with suppress(psutil.Error):
                is_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
                stopped_seconds = stopped_seconds + 1 if is_stopped else 0
            if stopped_seconds >= _SECONDS_WHILE_STOPPED:
                self._process.kill()
        return self._greeting.result()

    async def wait_for_failure(self) -> str:
        """What became of the engine. Seconds are counted and not read off a clock, which jumps after a suspend."""
        cpu_seconds, asleep_seconds = 0.0, 0
        while not await self._is_lost_within_a_second():
            self._silent_seconds += 1
            if self._silent_seconds == 1:
                self.send(Orders({}, []))
            with suppress(psutil.Error):
                process = psutil.Process(self._process.pid)
                before, cpu_seconds = cpu_seconds, sum(process.cpu_times()[:2])
                asleep_seconds = asleep_seconds + 1 if cpu_seconds == before else 0
                is_stopped = process.status() == psutil.STATUS_STOPPED
                allowed = _SECONDS_WHILE_STOPPED if is_stopped else _SECONDS_WHILE_ASLEEP
                is_stalled = asleep_seconds >= allowed and self._silent_seconds >= allowed
                if is_stalled or self._silent_seconds >= _SECONDS_WHILE_BUSY:
                    self._process.kill()
                    return f"has not answered for {self._silent_seconds} s"
        return "died"

    async def close(self, lets_it_tidy: bool) -> int:
        """End the process, and return its exit status."""
        if lets_it_tidy or self._is_lost.is_set():
            self.send(None)
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)
        self._process.kill()
        self._sender.shutdown(wait=False, cancel_futures=True)
        return await asyncio.to_thread(self._process.wait)

    async def _is_lost_within_a_second(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_lost.wait(), 1)
        return self._is_lost.is_set()

    def _receive(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(EOFError, OSError):
                while True:
                    self._loop.call_soon_threadsafe(self._take, self._connection.recv())
            self._loop.call_soon_threadsafe(self._take, None)

    def _take(self, message: Report | Ready | LoadFailed | None) -> None:
        """None is the end of the connection."""
        self._silent_seconds = 0
        if isinstance(message, Report):
            self._deliver(message)
        elif not self._greeting.done():
            self._greeting.set_result(message)
        if message is None:
            self._is_lost.set()
