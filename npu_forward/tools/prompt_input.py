"""npu-run's prompt, from its arguments and its standard input."""

import json
import os
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.paths import user_path

_MOST_BYTES = 64 << 20  # more text than any context holds
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\r\x1b"))
_SECONDS_FOR_A_PIPE = 3  # to bring its first byte, when there is a prompt already


def read_prompt(prompt: str | None, raw: bool, system: str | None, ids: str | None) -> str | list[int] | list[Any]:
    if system is not None and (raw or ids is not None):
        raise InputError("--system needs the chat template, so it cannot go with --raw or --ids")
    if ids is not None:
        if prompt is not None:
            raise InputError("give a prompt or --ids, not both")
        try:
            return [int(word) for word in ids.replace(",", " ").split()]
        except ValueError as error:
            raise InputError(f'--ids takes whole numbers, as in "1 2 3" ({error})') from None
    if prompt is None and not _is_redirected():
        raise InputError("give a prompt as an argument or on standard input")
    piped = _read_input() if prompt is None or _has_input() else ""
    if raw:
        text = piped + (prompt or "")
    else:
        piped = piped.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")
        text = "\n\n".join(part for part in (piped, prompt) if part and part.strip())
    if not text:
        raise InputError("the prompt is empty")
    if raw:
        return text
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, {"role": "user", "content": text}]


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(user_path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f"{path} does not hold a JSON schema, which is an object")
    return schema


def _is_redirected() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def _has_input() -> bool:
    """A script or a service may leave standard input open, and never write to it."""
    if not _is_redirected():
        return False
    descriptor = sys.stdin.fileno()
    if stat.S_ISREG(os.fstat(descriptor).st_mode) or select.select([descriptor], [], [], _SECONDS_FOR_A_PIPE)[0]:
        return True
    if _comes_from_a_command(descriptor):
        logger().info("waiting for the command that is piped in")
        return True
    # The command may have written and ended in the meantime.
    if select.select([descriptor], [], [], 0)[0]:
        return True
    logger().warning(f"standard input is open, but is not read, as nothing came on it in {_SECONDS_FOR_A_PIPE} s")
    return False


def _comes_from_a_command(descriptor: int) -> bool:
    """Whether it is some process's standard output, as in a pipeline, where the text may be any time in coming."""
    ours = os.fstat(descriptor)
    for process in psutil.pids():
        with suppress(OSError):  # it has ended, or is another user's
            if process != os.getpid() and os.path.samestat(ours, Path(f"/proc/{process}/fd/1").stat()):
                return stat.S_ISFIFO(ours.st_mode)
    return False


def _read_input() -> str:
    data = sys.stdin.buffer.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise InputError(f"standard input is over the limit of {_MOST_BYTES >> 20} MB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 text ({error})") from None
    controls = len(data) - len(data.translate(None, _CONTROL_BYTES))
    if "\0" in text or controls > len(data) / 4:
        raise InputError("standard input is not UTF-8 text: it has control bytes, as UTF-16 and binary files do")
    return text
