"""Progress of long work, on stderr."""

import sys
import time
from collections.abc import Iterator, Sequence

from npu_forward.log import logger

_SECONDS_BETWEEN_LINES = 5


def track[Item](items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield `items` under a progress bar or, where stderr is no terminal, with a log line now and then."""
    if sys.stderr.isatty():
        from rich import console, markup, progress

        stderr = console.Console(stderr=True)
        yield from progress.track(items, markup.escape(description), console=stderr, transient=True)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            logger().info(f"{description}: {done * 100 // len(items)}%")
            last_line = time.monotonic()
        yield item
