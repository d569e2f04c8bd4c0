"""Closes connections that send no request, so that they cannot use up the process's descriptors."""

import asyncio
import errno
import resource
import time
from collections import OrderedDict
from typing import Any, override

from uvicorn.protocols.http.h11_impl import H11Protocol

from npu_forward.log import logger
from npu_forward.tools.server.options import HEADER_SECONDS, IDLE_SECONDS

_MOST_IDLE = 4096
_SECONDS_BETWEEN_WARNINGS = 60


def guarded_protocol() -> type[H11Protocol]:
    """h11 bounds the size of the headers. This adds a deadline for them, and a limit on connections without one."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most_idle = _MOST_IDLE if soft_limit == resource.RLIM_INFINITY else min(soft_limit // 2, _MOST_IDLE)
    idle: OrderedDict[asyncio.BaseTransport, asyncio.TimerHandle] = OrderedDict()  # longest idle first

    def no_longer_idle(transport: asyncio.BaseTransport) -> None:
        if deadline := idle.pop(transport, None):
            deadline.cancel()

    class GuardedProtocol(H11Protocol):
        @override
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_request(HEADER_SECONDS)

        @override
        def handle_events(self) -> None:
            super().handle_events()
            if self._has_request:
                no_longer_idle(self.transport)

        @override
        def on_response_complete(self) -> None:
            super().on_response_complete()
            if not self._has_request and not self.transport.is_closing():
                self._await_request(IDLE_SECONDS)

        @override
        def connection_lost(self, exc: Exception | None) -> None:
            no_longer_idle(self.transport)
            super().connection_lost(exc)

        @property
        def _has_request(self) -> bool:
            return self.cycle is not None and not self.cycle.response_complete

        def _await_request(self, seconds: float) -> None:
            no_longer_idle(self.transport)
            idle[self.transport] = self.loop.call_later(seconds, self.transport.close)
            if len(idle) > most_idle:
                oldest = next(iter(idle))
                no_longer_idle(oldest)
                oldest.close()

    return GuardedProtocol


class LoopErrors:
    """The event loop's exception handler. asyncio's own writes a traceback for every connection that it refuses."""

    def __init__(self) -> None:
        self._next_warning = 0.0

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if getattr(context.get("exception"), "errno", None) not in (errno.EMFILE, errno.ENFILE):
            loop.default_exception_handler(context)
        elif time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            logger().warning("the limit on open files is reached, so new connections wait; see `ulimit -n`")
