"""A completion's reply, whole or streamed. Chat and text completions differ only in the shape of a choice."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import ClassVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from npu_forward.tools.server.dialects.openai.fields import SamplingFields
from npu_forward.tools.server.dialects.openai.wire import Json, error_body, event, json_response
from npu_forward.tools.server.failures import as_request_error
from npu_forward.tools.server.generation import Event, Generation
from npu_forward.tools.server.service import Service

_KEEP_ALIVE_SECONDS = 2
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Reply(ABC):
    """An ASGI response. Making one does all the slow preparation, so it belongs in a thread."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, service: Service, request: SamplingFields, generation: Generation) -> None:
        service.check(generation)
        self._service, self._generation = service, generation
        self._streams_usage = bool(request.stream_options.include_usage)
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_kind if generation.is_streamed else self.whole_kind,
            "created": int(time.time()),
            "model": service.name,
        }

    @abstractmethod
    def _whole_choice(self, index: int, events: list[Event]) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, news: Event) -> list[Json]: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, generation = self._service, self._generation
        with service.submit(generation.jobs(service.end_tokens), receive) as inbox:
            batches = service.follow(generation, inbox)
            if generation.is_streamed:
                await self._stream(batches, send)
                return
            events: list[list[Event]] = [[] for _ in generation.answers]
            async for batch in batches:
                for news in batch:
                    events[news.choice].append(news)
        is_small = generation.logprobs is None  # with them, a long answer would keep other streams waiting
        response = self._whole(events) if is_small else await asyncio.to_thread(self._whole, events)
        await response(scope, receive, send)

    def _whole(self, events: list[list[Event]]) -> Response:
        choices = [self._whole_choice(index, its_events) for index, its_events in enumerate(events)]
        return json_response(self._head | {"choices": choices} | self._totals())

    async def _stream(self, batches: AsyncIterator[list[Event]], send: Send) -> None:
        async def write(data: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        written = time.monotonic()
        try:
            async for batch in batches:
                if batch or time.monotonic() - written > _KEEP_ALIVE_SECONDS:
                    await write(self._chunks(batch) or b": keep-alive\n\n", self._generation.is_finished)
                    written = time.monotonic()
        except Exception as error:
            failure = as_request_error(error)
            with suppress(OSError):
                await write(event(error_body(failure)), is_last=True)
            raise failure from None

    def _chunks(self, batch: list[Event]) -> bytes:
        head = self._head | {"usage": None} if self._streams_usage else self._head
        chunks = [head | {"choices": [choice]} for news in batch for choice in self._chunk_choices(news)]
        if not self._generation.is_finished:
            return b"".join(map(event, chunks))
        chunks[-1]["timings"] = self._generation.timings
        if self._streams_usage:
            chunks.append(head | {"choices": []} | self._totals())
        return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"

    def _totals(self) -> Json:
        generation = self._generation
        usage = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }
        return {"usage": usage, "timings": generation.timings}
