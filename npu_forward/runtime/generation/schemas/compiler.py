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

_CPU_SECONDS, _CPU_SECONDS_FOR_EACH = 1.5, 0.05
_MOST_MEMORY = 200 << 20
_SECONDS_BETWEEN_LOOKS = 0.01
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
        self._known: OrderedDict[str, Rules] = OrderedDict()  # least recently used first
        self._renew_locks()
        os.register_at_fork(after_in_child=self._renew_locks)

    def __call__(self, subjects: Sequence[Subject]) -> list[Rules]:
        keys = [json.dumps(subject) for subject in subjects]
        with self._lock:
            found = {key: self._known[key] for key in keys if key in self._known}
        if new := [key for key in keys if key not in found]:
            with self._processes:
                found |= dict(zip(new, _compile_apart(new), strict=True))
        with self._lock:
            for key, rules in found.items():
                self._known[key] = rules
                self._known.move_to_end(key)
            while len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
        return [found[key] for key in keys]

    def _renew_locks(self) -> None:
        self._lock, self._processes = threading.Lock(), threading.Semaphore(2)


def _compile_apart(subjects: list[str]) -> list[Rules]:
    """Each subject is JSON. The process answers with a line for each, so the first that it lacks is to blame."""
    command = [sys.executable, "-P", "-m", f"{__package__}.trial"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe, finished = subprocess.PIPE, threading.Event()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=variables) as process:
        cpu_seconds = _CPU_SECONDS + _CPU_SECONDS_FOR_EACH * len(subjects)
        threading.Thread(target=_watch, args=(psutil.Process(process.pid), cpu_seconds, finished), daemon=True).start()
        try:
            output, _ = process.communicate("\n".join(subjects).encode())
        finally:
            finished.set()
            process.kill()
    answers = [json.loads(line) for line in output.split(b"\n")[:-1]]
    answers += [{"problem": "it is too complex"}] * (len(subjects) - len(answers))
    for subject, answer in zip(subjects, answers, strict=True):
        tool = Subject(*json.loads(subject)).tool
        whose = "the schema" if tool is None else f"the schema of the tool {tool}"
        if "problem" in answer:
            raise InputError(f"{whose} cannot be enforced: {answer['problem']}")
        if answer["skipped"] and tool is None:
            logger().warning(
                f"{whose} is not strict, so what cannot be enforced is skipped", keywords=answer["skipped"]
            )
    return [Rules(answer["start"], answer["lark"]) for answer in answers]


def _watch(process: psutil.Process, cpu_seconds: float, finished: threading.Event) -> None:
    """CPU time is counted, and not the clock's, so that a busy machine refuses nothing more."""
    with suppress(psutil.Error):
        while not finished.wait(_SECONDS_BETWEEN_LOOKS):
            times = process.cpu_times()
            if times.user + times.system > cpu_seconds or process.memory_info().rss > _MOST_MEMORY:
                process.kill()


compile_schemas = _Compiler()
