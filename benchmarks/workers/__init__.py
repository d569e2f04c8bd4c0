"""Each worker runs in its own runtime's environment, with its settings as a JSON argument."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any


def settings() -> dict[str, Any]:
    return json.loads(sys.argv[1])


def serve(generate: Callable[..., float]) -> None:
    """`generate(prompts, tokens)` returns the `time.perf_counter()` at which every prompt had its first token."""
    for line in sys.stdin:
        request = json.loads(line)
        started = time.perf_counter()
        first = generate(**request)
        print(json.dumps([first - started, time.perf_counter() - started]), flush=True)
