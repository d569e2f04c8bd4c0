"""What the HTTP process and the engine process say to each other: pickles, over a socket pair of their own."""

import pickle
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from npu_forward.runtime.options import LoadOptions
from npu_forward.tools.server.failures import RequestError

if TYPE_CHECKING:
    from npu_forward.runtime.batching.sequence import Request, Token
    from npu_forward.runtime.sampling import Logprobs

_LENGTH = struct.Struct("<Q")


def frame(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def take_messages(received: bytearray) -> list[Any]:
    """Remove the whole frames from the start of `received`."""
    messages = []
    while len(received) >= _LENGTH.size and len(received) >= (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
        messages.append(pickle.loads(received[_LENGTH.size : end]))
        del received[:end]
    return messages


# To the engine. Each job has a number that is never used again.


class Load(NamedTuple):
    model: str
    options: LoadOptions
    log_format: str


class Generate(NamedTuple):
    request: "Request"
    grammar: str | None
    is_watched: bool  # its tokens are wanted as they come, and not only at the end


class Transcribe(NamedTuple):
    audio: bytes
    options: dict[str, Any]


class Submit(NamedTuple):
    jobs: dict[int, Generate | Transcribe]


class Cancel(NamedTuple):
    jobs: list[int]


# From the engine.


@dataclass
class Status:
    launcher: dict[str, Any] = field(default_factory=dict)
    running: int = 0
    waiting: int = 0
    pool_pages: int = 0
    used_pages: int = 0  # by requests, by the prefix cache, or by both
    cached_pages: int = 0
    page_bytes: int = 0
    preemptions: int = 0
    batch_check_mismatches: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    passes: int = 0
    decode_ms: dict[int, float] = field(default_factory=dict)  # recent cost of a pass, by the streams in it


class Ready(NamedTuple):
    pack: Path
    is_speech: bool
    context: int
    vocabulary: int
    status: Status
    is_sparse: bool = False


class LoadFailed(NamedTuple):
    reason: str


class Progress(NamedTuple):
    """Of one `Generate`, since the last report."""

    tokens: list["Token"]
    finish_reason: str | None
    prompt_logprobs: list["Logprobs"]  # in the first report
    cached_tokens: int
    generated: int
    timings: dict[str, float]


class Report(NamedTuple):
    news: dict[int, Any]  # by job: Progress, a Transcript or a RequestError
    status: Status | None


def is_last(news: Progress | RequestError | Any) -> bool:
    return not isinstance(news, Progress) or news.finish_reason is not None
