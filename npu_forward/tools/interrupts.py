"""Ctrl-C ends a command quietly at any moment, from its first import to its last."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

INTERRUPTED = 130


def exit_at_once_on_interrupt() -> None:
    """For the times when there is nothing to tidy. A process that was told to ignore Ctrl-C goes on doing so."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit)


@contextmanager
def interruptible() -> Iterator[None]:
    """Within this, Ctrl-C unwinds the stack as usual, and then exits, whatever a library has turned it into."""
    interrupts: list[int] = []

    def interrupt(number: int, _frame: Any) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    def exit_if_swallowed(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:  # it came in a callback or a finaliser
            _exit()
        usual_hook(unraisable)

    usual_handler, usual_hook = signal.getsignal(signal.SIGINT), sys.unraisablehook
    if usual_handler is _exit:
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = exit_if_swallowed
    try:
        yield
    except BaseException as error:
        if interrupts or isinstance(error, KeyboardInterrupt):
            sys.exit(INTERRUPTED)
        raise
    finally:
        signal.signal(signal.SIGINT, usual_handler)
        sys.unraisablehook = usual_hook


def _exit(*_: Any) -> None:
    os._exit(INTERRUPTED)
