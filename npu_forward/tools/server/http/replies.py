"""Runs a request for text in any dialect: whole or streamed, with keep-alives, cancelling and errors."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from npu_forward.runtime.generation.events import Event
from npu_forward.runtime.tasks import Task
from npu_forward.tools.server.failures import RequestError, as_request_error
from npu_forward.tools.server.http.bodies import limited
from npu_forward.tools.server.http.dialect import Dialect, Reply
from npu_forward.tools.server.http.json_text import Json, json_response, read_json_object
from npu_forward.tools.server.options import MAX_BODY_BYTES
from npu_forward.tools.server.service import Service

_KEEP_ALIVE_SECONDS = 2
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # the second is for nginx
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}


def error_response(dialect: Dialect, error: RequestError) -> Response:
    return json_response(dialect.error_body(error), error.status, _ERROR_HEADERS.get(error.status))


class TextEndpoint:
    """An ASGI application for one of a dialect's `replies`."""

    def __init__(self, service: Service, dialect: Dialect, new_reply: Callable[[Service, Json], Reply]) -> None:
        self._service, self._dialect, self._new_reply = service, dialect, new_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        service.admit(Task.GENERATE)
        body = await limited(Request(scope, receive), MAX_BODY_BYTES).body()
        model = service.supervisor.loaded
        reply = await service.in_thread(self._prepare, body)
        if service.supervisor.loaded is not model:  # the engine has restarted meanwhile, perhaps with other tokens
            raise service.supervisor.unavailable()
        generation = reply.generation
        with service.open_inbox(len(generation.answers), receive) as inbox:
            batches = service.follow(generation, inbox)
            if generation.request.is_streamed:
                await self._stream(reply, batches, send)
                return
            events = [event async for batch in batches for event in batch]
        is_small = generation.request.logprobs is None  # with them, a long answer would keep other streams waiting
        response = _whole(reply, events) if is_small else await service.in_thread(_whole, reply, events)
        await response(scope, receive, send)

    def _prepare(self, body: bytes) -> Reply:
        return self._new_reply(self._service, read_json_object(body))

    async def _stream(self, reply: Reply, batches: AsyncIterator[list[Event]], send: Send) -> None:
        async def write(data: bytes, is_last: bool) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": not is_last})

        headers = [(b"content-type", self._dialect.stream_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        written = time.monotonic()
        try:
            async for batch in batches:
                if batch and reply.generation.request.prompt_logprobs:  # these chunks can be large
                    await write(await self._service.in_thread(reply.chunks, batch), reply.generation.is_finished)
                elif batch:
                    await write(reply.chunks(batch), reply.generation.is_finished)
                elif time.monotonic() - written > _KEEP_ALIVE_SECONDS:
                    await write(self._dialect.keep_alive, is_last=False)
                else:
                    continue
                written = time.monotonic()
        except Exception as error:
            failure = as_request_error(error)
            with suppress(OSError):
                await write(self._dialect.stream_error(failure), is_last=True)
            raise failure from None


def _whole(reply: Reply, events: list[Event]) -> Response:
    return json_response(reply.whole(events))
