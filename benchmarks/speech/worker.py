"""The loop of a speech worker, which runs in its own runtime's environment."""

import json
import sys
import time
from collections.abc import Callable

Heard = tuple[str, str, list[tuple[str, float, float]]]  # text, language, words


def serve(transcribe: Callable[[str], Heard]) -> None:
    for line in sys.stdin:
        started = time.perf_counter()
        text, language, words = transcribe(json.loads(line))
        seconds = time.perf_counter() - started
        print(json.dumps({"seconds": seconds, "text": text, "language": language, "words": words}), flush=True)
