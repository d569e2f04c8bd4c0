"""What the HTTP process and the engine process say to each other, over a `multiprocessing` connection."""

from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from npu_forward.runtime.jobs import JobLimits, Orders, Progress
from npu_forward.runtime.options import LoadOptions
from npu_forward.runtime.tasks import Task
from npu_forward.runtime.text.assets import TextAssets

# To the engine.


class Load(NamedTuple):
    model: str
    options: LoadOptions
    log_format: str


class Transcribe(NamedTuple):
    audio: bytes
    options: dict[str, Any]


# After the `Load` come `Orders`. The engine answers each with its status, so an empty one asks whether it is alive.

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
    """The HTTP process never opens the pack. It knows the model from this alone, so the two cannot disagree."""

    pack: Path
    task: Task
    status: Status
    assets: TextAssets | None = None  # these two are of a model that generates
    limits: JobLimits | None = None


class LoadFailed(NamedTuple):
    reason: str


class Report(NamedTuple):
    news: dict[int, Any]  # by job: Progress, a Transcript or a RequestError
    status: Status | None


def is_last(news: Any) -> bool:
    return not isinstance(news, Progress) or news.finish_reason is not None


def receive_work(connection: Connection, waits: bool) -> list[Orders[Any]]:
    """All that has arrived. If it `waits`, that is at least one message. A None tells the engine to end."""
    messages = [connection.recv()] if waits else []
    while connection.poll():
        messages.append(connection.recv())
    if None in messages:
        raise EOFError
    return messages
