"""The interface that each API implements. Everything else about serving it is written once, in this folder."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from starlette.datastructures import Headers
from starlette.routing import Route

from npu_forward.runtime.generation.events import Event
from npu_forward.runtime.generation.generation import Generation
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.http.json_text import Json
from npu_forward.tools.server.service import Service


class Reply(Protocol):
    """One request for text. Making one parses and prepares it, which is done in a thread."""

    generation: Generation

    def whole(self, events: list[Event]) -> Json:
        """The body of a reply that is not streamed."""

    def chunks(self, events: list[Event]) -> bytes:
        """The next part of a stream. If the generation has finished, it is the last."""


class Dialect(NamedTuple):
    replies: dict[str, Callable[[Service, Json], Reply]]  # by the path that their requests are posted to
    other_routes: Callable[[Service], list[Route]]
    error_body: Callable[[RequestError], Json]
    key_of: Callable[[Headers], str]  # the API key that a request carries, or ""
    stream_type: str  # the media type
    keep_alive: bytes  # what a stream says while it has nothing to say
    stream_error: Callable[[RequestError], bytes]  # the last part of a stream that fails
