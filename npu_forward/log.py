"""The package's logger. It writes to stderr unless the application has configured structlog."""

import sys
from typing import Any

import structlog
from structlog.typing import EventDict


def render_readably(_logger: object, level: str, event: EventDict) -> str:
    """The event's text whole, then its fields. `repr` keeps users' text from starting a new line."""
    prefix = "" if level == "info" else f"{level}: "
    fields = "".join(f" {key}={value!r}" for key, value in event.items() if key != "event")
    return f"{prefix}{event['event']}{fields}"


def logger() -> Any:
    if structlog.is_configured():
        return structlog.get_logger("npu_forward")
    return structlog.wrap_logger(structlog.PrintLogger(sys.stderr), processors=[render_readably])
