"""The process that tries schemas. It reads a `Subject` on each line, and writes its rules or its problem."""

import hashlib
import json
import random
import string
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from npu_forward.runtime.generation.schemas.pruning import Pruner, UnenforceableError
from npu_forward.runtime.generation.schemas.rules import RuleWriter
from npu_forward.runtime.text.matchers import new_matcher, reason_of

_STACK_BYTES = 1 << 20  # a fraction of a thread's usual stack, so that what passes here has room to spare
_BYTES = LLTokenizer("byte")
_WALKED_BYTES, _WALKED_WORDS = 64, 12
_WORDS, _FUEL_FOR_WORDS = 2000, 50_000  # a fraction of a real vocabulary, and of the work that llguidance allows a step


class _MadeUpWords:
    """A vocabulary as llguidance takes it. Some patterns are too much work only when tokens are longer than a byte."""

    bos_token_id, eos_token_id, special_token_ids = None, 256, (256,)

    def __init__(self) -> None:
        chance, letters = random.Random(0), string.ascii_lowercase + string.digits + " "
        words = ["".join(chance.choices(letters, k=chance.randint(2, 12))).encode() for _ in range(_WORDS)]
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>", *words]

    def __call__(self, text: str) -> list[int]:
        return list(text.encode())


@cache
def _words() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_MadeUpWords()))


def _problem_on_a_walk(matcher: LLMatcher, steps: int) -> str | None:
    """Goes a little way into a grammar, since llguidance puts off much of its work until then."""
    chance = random.Random(0)
    for _ in range(steps):
        if matcher.is_error() or matcher.is_stopped():
            break
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if not allowed:
            break
        matcher.consume_token(chance.choice(allowed))
    return reason_of(matcher) if matcher.is_error() else None


def _problem_with(lark: str) -> str | None:
    return _problem_on_a_walk(new_matcher(_BYTES, lark), _WALKED_BYTES)


def _problem_with_schema(schema: dict[str, Any]) -> str | None:
    lark = f"start: %json {json.dumps(schema)}"
    if (problem := _problem_with(lark)) or "pattern" not in schema:
        return problem
    return _problem_on_a_walk(new_matcher(_words(), lark, fuel=_FUEL_FOR_WORDS), _WALKED_WORDS)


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
    problem: str | None = "it is not a valid schema"
    for attempt in attempts:
        try:
            lark = attempt()
        except (TypeError, AttributeError, RecursionError):  # a keyword has a value of the wrong kind, or goes too deep
            continue
        if (problem := _problem_with(f"start: {name}\n{lark}")) is None:
            return {"start": name, "lark": lark, "skipped": sorted(pruner.skipped)}
    return {"problem": problem}


def _serve() -> None:
    for line in sys.stdin.read().splitlines():
        print(json.dumps(_answer(line)), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
