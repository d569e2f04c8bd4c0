"""Lets one thread at a time use the device, and lets none of them starve."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from npu_forward.errors import ForwardError


class Turns:
    """A re-entrant lock. A thread that takes turn after turn would never let another into a plain one."""

    def __init__(self) -> None:
        self._held = threading.Lock()
        self._next_in_line = threading.Lock()  # held by the thread that waits, so that the holder queues behind it
        self._holder: int | None = None
        self._process = os.getpid()

    @property
    def is_stranded(self) -> bool:
        """Whether this process was forked while a thread that it does not have was using the device."""
        if self._process != os.getpid() and not (self._held.locked() or self._next_in_line.locked()):
            self._process = os.getpid()
        return self._process != os.getpid()

    @contextmanager
    def take(self) -> Iterator[None]:
        if self._holder == threading.get_ident():
            yield
            return
        if self.is_stranded:
            raise ForwardError("this process was forked while another thread was running a model; load the model again")
        with self._next_in_line:
            self._held.acquire()
        try:
            self._holder = threading.get_ident()
            yield
        finally:
            self._leave()

    @contextmanager
    def take_if_free(self) -> Iterator[bool]:
        """Never waits and never re-enters, so a finaliser may call it whatever it has interrupted."""
        if not self._held.acquire(blocking=False):
            yield False
            return
        try:
            self._holder = threading.get_ident()
            yield True
        finally:
            self._leave()

    def _leave(self) -> None:
        self._holder = None
        self._held.release()
