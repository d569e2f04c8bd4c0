"""Has schemas turned into rules by a process of their own, which is ended if it takes too much.

A few kilobytes of schema can make llguidance overflow its stack, or take gigabytes and minutes. What has passed
there is safe to compile beside other requests.
"""

import json
import os
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.runtime.generation.schemas.pruning import outline_of

_CPU_SECONDS, _CPU_SECONDS_FOR_EACH = 1.5, 0.05
_MOST_MEMORY = 200 << 20
_SECONDS_BETWEEN_LOOKS = 0.01
_MOST_FAILURES = 3  # processes that one request may have had ended
_REMEMBERED = 512  # schemas; an agent sends the same tools on every turn


class Subject(NamedTuple):
    schema: dict[str, Any]
    is_strict: bool
    tool: str | None = None  # whose arguments it describes; None for the content


class Rules(NamedTuple):
    start: str  # the name of the rule for a whole value
    lark: str


class _Compiler:
    def __init__(self) -> None:
        self._known: OrderedDict[str, Rules | str] = OrderedDict()  # or the refusal; least recently used first
        self._renew_locks()
        os.register_at_fork(after_in_child=self._renew_locks)

    def __call__(self, subjects: Sequence[Subject]) -> list[Rules]:
        keys = [json.dumps(subject) for subject in subjects]
        found = self._recall(keys)
        if len(found) < len(set(keys)):
            with self._processes:
                found |= self._recall(keys)  # another request may have brought them meanwhile
                new = {key: subject for key, subject in zip(keys, subjects, strict=True) if key not in found}
                found |= zip(new, _outcomes(list(new.values())), strict=False)
                self._remember(found)
        all_rules = []
        for key in keys:
            if isinstance(outcome := found[key], str):
                raise InputError(outcome)
            all_rules.append(outcome)
        return all_rules

    def _recall(self, keys: list[str]) -> dict[str, Rules | str]:
        with self._lock:
            found = {key: self._known[key] for key in keys if key in self._known}
            for key in found:
                self._known.move_to_end(key)
        return found

    def _remember(self, found: dict[str, Rules | str]) -> None:
        with self._lock:
            self._known |= found
            while len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)

    def _renew_locks(self) -> None:
        self._lock, self._processes = threading.Lock(), threading.Semaphore(2)


def _outcomes(subjects: list[Subject]) -> list[Rules | str]:
    """The rules or the refusal of each, as far as the first that is too complex and has no outline to fall back on."""
    outcomes: list[Rules | str] = []
    for failures in range(_MOST_FAILURES):
        answers = _try_apart(subjects)
        outcomes += map(_outcome, subjects, answers)
        if len(answers) == len(subjects):
            return outcomes
        to_blame, *rest = subjects[len(answers) :]
        if _outlined(to_blame) is to_blame:
            break
        # After a second failure, none of the others is risked in full.
        subjects = [_outlined(to_blame), *(map(_outlined, rest) if failures else rest)]
    return [*outcomes, _outcome(to_blame, {"problem": "it is too complex"})]


def _outlined(subject: Subject) -> Subject:
    if subject.is_strict or subject.tool is None:
        return subject
    return subject._replace(schema=outline_of(subject.schema))


def _outcome(subject: Subject, answer: dict[str, Any]) -> Rules | str:
    whose = "the schema" if subject.tool is None else f"the schema of the tool {subject.tool}"
    if "problem" in answer:
        return f"{whose} cannot be enforced: {answer['problem']}"
    if answer["skipped"] and subject.tool is None:
        logger().warning(f"{whose} is not strict, so what cannot be enforced is skipped", keywords=answer["skipped"])
    return Rules(answer["start"], answer["lark"])


def _try_apart(subjects: list[Subject]) -> list[dict[str, Any]]:
    """The process answers with a line for each. If it has to be ended, the first that it lacks is to blame."""
    if not subjects:
        return []
    command = [sys.executable, "-P", "-m", f"{__package__}.trial"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe, finished = subprocess.PIPE, threading.Event()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=variables) as process:
        cpu_seconds = _CPU_SECONDS + _CPU_SECONDS_FOR_EACH * len(subjects)
        threading.Thread(target=_watch, args=(psutil.Process(process.pid), cpu_seconds, finished), daemon=True).start()
        try:
            output, _ = process.communicate("\n".join(map(json.dumps, subjects)).encode())
        finally:
            finished.set()
            process.kill()
    *whole_lines, _ = output.split(b"\n")
    return [json.loads(line) for line in whole_lines]


def _watch(process: psutil.Process, cpu_seconds: float, finished: threading.Event) -> None:
    """CPU time is counted, and not the clock's, so that a busy machine refuses nothing more."""
    with suppress(psutil.Error):
        while not finished.wait(_SECONDS_BETWEEN_LOOKS):
            times = process.cpu_times()
            if times.user + times.system > cpu_seconds or process.memory_info().rss > _MOST_MEMORY:
                process.kill()


compile_schemas = _Compiler()
