"""Request bodies, within their limits."""

import asyncio

from starlette.requests import Request
from starlette.types import Message

from npu_forward.tools.server.failures import RequestError, hung_up
from npu_forward.tools.server.options import STALL_SECONDS


def limited(request: Request, limit: int) -> Request:
    """The same request, whose body is refused as soon as it is known to pass `limit` bytes."""
    received = 0

    def check(size: int) -> None:
        if size > limit:
            raise RequestError(413, f"the request's body is over the limit of {limit >> 20} MB", "request_too_large")

    async def receive() -> Message:
        nonlocal received
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await request.receive()
        except TimeoutError:
            raise RequestError(408, f"no more of the request's body came in {STALL_SECONDS} seconds") from None
        if message["type"] == "http.disconnect":
            raise hung_up()
        received += len(message.get("body", b""))
        check(received)
        return message

    check(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)
