"""The process that tries schemas. It reads a `Subject` on each line, and writes its rules or its problem."""

import hashlib
import json
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

from llguidance import LLTokenizer

from npu_forward.runtime.generation.schemas.pruning import Pruner, UnenforceableError
from npu_forward.runtime.generation.schemas.rules import RuleWriter
from npu_forward.runtime.text.matchers import new_matcher, reason_of

_STACK_BYTES = 1 << 20  # a fraction of a thread's usual stack, so that what passes here has room to spare
_WALKED_BYTES = 64
_BYTES = LLTokenizer("byte")


def problem_with(lark: str) -> str | None:
    """Compiles a grammar and walks a little way into it, since much of the work is put off until then."""
    matcher = new_matcher(_BYTES, lark)
    chance = random.Random(0)
    for _ in range(_WALKED_BYTES):
        if matcher.is_error() or matcher.is_stopped():
            break
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        if not allowed:
            break
        matcher.consume_token(chance.choice(allowed))
    return reason_of(matcher) if matcher.is_error() else None


def _problem_with_schema(schema: dict[str, Any]) -> str | None:
    return problem_with(f"start: %json {json.dumps(schema)}")


def _answer(line: str) -> dict[str, Any]:
    schema, is_strict, tool = json.loads(line)
    name = "json_" + hashlib.sha256(json.dumps([schema, is_strict, tool is None]).encode()).hexdigest()[:12]
    pruner = Pruner(_problem_with_schema, is_strict, may_skip_types=tool is not None)
    try:
        pruned = pruner.prune(schema)
    except UnenforceableError as error:
        return {"problem": str(error)}
    writer = RuleWriter(name, for_arguments=tool is not None, is_lenient=not is_strict)
    # The first of these that compiles is taken. llguidance's own rules take some schemas that ours cannot.
    attempts: list[Callable[[], str]] = [lambda: writer.in_any_order(pruned), lambda: writer.in_listed_order(pruned)]
    if tool is not None and not is_strict:
        attempts.append(lambda: writer.in_any_order(pruner.without_failing_properties(pruned)))
        attempts.append(lambda: writer.in_listed_order({"type": "object"}))
    for attempt in attempts:
        lark = attempt()
        if (problem := problem_with(f"start: {name}\n{lark}")) is None:
            return {"start": name, "lark": lark, "skipped": sorted(pruner.skipped)}
    return {"problem": problem}


def _serve() -> None:
    for line in sys.stdin.read().splitlines():
        print(json.dumps(_answer(line)), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
