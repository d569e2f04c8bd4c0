"""The threads that walk a program.

Numba's own threading layers are not used. They fork and join once per step, the fast ones are not in its
wheel, and they stall when a thread loses its core. Here a pass is one call; each thread starts on its own
share of a step's tasks and then takes what is left of the others', so a late thread holds up nobody.
"""

import ctypes
import os
import threading
import weakref
from typing import NamedTuple

import numpy as np

from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.program.steps import (
    COUNT,
    ENTRY,
    RECORD,
    STREAM,
    STREAM_BYTES,
    TASKS_PER_COUNT,
    WORDS,
    Program,
    Step,
)
from npu_forward.kernels.vector.atomics import call_entry_point, fetch_add, pause, read, yield_core
from npu_forward.kernels.vector.memory import CACHE_LINE, pointer_to, prefetch

SCRATCH_FLOATS = 1 << 19
MAX_THREADS = 256
_MAX_STEPS = 4096  # of one walk
_CELL_BYTES = 8
_LINE = 2 * CACHE_LINE // _CELL_BYTES  # counters sit two cache lines apart, since cores fetch lines in pairs
_SPINS_BEFORE_YIELDING = 512
_SPINS_BEFORE_SLEEPING = 8192  # a few milliseconds: longer than the gap between two passes
_WARM_BYTES = 256 << 10  # of the next stream, that a waiting thread may pull into its cache
_WARM_LINES = 8  # that it prefetches before it looks again whether the step has ended

# Cells of `_Board.state`.
_EPOCH = 0  # goes up when a walk opens and when it closes, so it is odd while helpers may join
_RECORDS = 1  # the address of the first step's record
_STEPS = 2
_THREADS = 3
_STOP = 4  # set when the team is closed
_HELPING = _LINE  # how many helpers are inside the walk

# Cells of the line of counters that follows those of a step's shares.
_FINISHED = 0  # how many tasks have ended
_AGREED = 1  # the step's number of tasks plus one, or 0 until a thread reaches the step


class _Board(NamedTuple):
    """What the threads share."""

    state: Pointer
    # int64 (steps, threads + 1, _LINE). A step has a line for each thread's share, which counts the tasks claimed of
    # it, and a last line with `_FINISHED` and `_AGREED`.
    counters: Pointer


@compiled
def _relax(spins: int) -> None:
    if spins < _SPINS_BEFORE_YIELDING:
        pause()
    else:
        yield_core()


@compiled
def _work(thread: int, threads: int, scratch: Pointer, record: Pointer, tasks: int, claimed: Pointer) -> int:
    """Run tasks until none is unclaimed, and return how many this thread ran."""
    ran = 0
    for turn in range(threads):
        share = (thread + turn) % threads
        first, end = tasks * share // threads, tasks * (share + 1) // threads
        while first + read(claimed + share * _LINE) < end:
            task = first + fetch_add(claimed + share * _LINE, 1)
            if task < end:
                call_entry_point(record[ENTRY], task, scratch, record[WORDS])
                ran += 1
    return ran


@compiled
def _task_count(record: Pointer, agreed: Pointer) -> int:
    """The number of tasks that the step had when the first thread reached it.

    A later step may rewrite the count while a slow thread is only arriving, so threads leave the number in `agreed`.
    The count is read first. If `agreed` is still unset after that, no thread has got past this step, and what was
    read is valid.
    """
    tasks: int = read(pointer_to(np.int64, record[COUNT])) * record[TASKS_PER_COUNT]
    earlier: int = read(agreed)
    if earlier:
        return earlier - 1
    agreed[0] = tasks + 1
    return tasks


@compiled
def _next_stream(records: Pointer, step: int, steps: int) -> int:
    """The first step after `step` that has a stream, or `steps` if there is none."""
    step += 1
    while step < steps and records[step * RECORD + STREAM] == 0:
        step += 1
    return step


@compiled
def _share_of_stream(record: Pointer, thread: int, threads: int) -> int:
    """The address that this thread will start reading a step's stream from."""
    first_task = record[TASKS_PER_COUNT] * thread // threads
    address: int = record[STREAM] + first_task * record[STREAM_BYTES]
    return address


@compiled
def _walk(thread: int, scratch: Pointer, board: _Board) -> None:
    """Go through every step. While it waits for the others to finish one, a thread prefetches the next stream."""
    records = pointer_to(np.int64, board.state[_RECORDS])
    steps, threads = board.state[_STEPS], board.state[_THREADS]
    streaming_step = -1
    warm = warm_end = 0  # the addresses of that step's stream that this thread has yet to prefetch
    for step in range(steps):
        if streaming_step <= step:
            streaming_step = _next_stream(records, step, steps)
            warm = warm_end = 0
            if streaming_step < steps:
                warm = _share_of_stream(records + streaming_step * RECORD, thread, threads)
                warm_end = warm + _WARM_BYTES
        record = records + step * RECORD
        claimed = board.counters + step * (threads + 1) * _LINE
        totals = claimed + threads * _LINE
        tasks = _task_count(record, totals + _AGREED)
        ran = _work(thread, threads, scratch, record, tasks, claimed)
        if ran:
            fetch_add(totals + _FINISHED, ran)
        spins = 0
        while read(totals + _FINISHED) < tasks:
            if warm < warm_end:
                for _ in range(_WARM_LINES):
                    prefetch(pointer_to(np.int8, warm))
                    warm += CACHE_LINE
            else:
                _relax(spins)
                spins += 1


@compiled
def _lead(thread: int, scratch: Pointer, board: _Board) -> None:
    """Open a walk, take part in it, close it, and wait until every helper has left."""
    for line in range(board.state[_STEPS] * (board.state[_THREADS] + 1)):
        counters = board.counters + line * _LINE
        counters[0] = counters[_AGREED] = 0
    fetch_add(board.state + _EPOCH, 1)
    _walk(thread, scratch, board)
    fetch_add(board.state + _EPOCH, 1)
    spins = 0
    while read(board.state + _HELPING):
        _relax(spins)
        spins += 1


@compiled
def _help(thread: int, scratch: Pointer, board: _Board) -> None:
    """Join each walk that opens, and return when none has for a while."""
    walked, spins = 0, 0
    while spins < _SPINS_BEFORE_SLEEPING and not read(board.state + _STOP):
        epoch = read(board.state + _EPOCH)
        has_new_walk = epoch % 2 == 1 and epoch != walked
        if not has_new_walk:
            _relax(spins)
            spins += 1
            continue
        fetch_add(board.state + _HELPING, 1)
        is_open = read(board.state + _EPOCH) == epoch  # if it still is, the leader will wait for this thread
        is_wanted = thread < board.state[_THREADS]
        if is_open and is_wanted:
            _walk(thread, scratch, board)
        fetch_add(board.state + _HELPING, -1)
        if not is_wanted:
            return
        walked, spins = epoch, 0


class _Member:
    """One thread's call into compiled code. ctypes releases the GIL for its duration."""

    def __init__(self, step: Step, thread: int) -> None:
        self._step = step
        self._scratch = zeros(SCRATCH_FLOATS, np.float32)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
        self._function = prototype(step.entry.address)
        self._arguments = (thread, self._scratch.ctypes.data, step.words.ctypes.data)

    def __call__(self) -> None:
        self._function(*self._arguments)


def _serve(member: _Member, wanted: threading.Event, board: _Board) -> None:
    """A helper thread: sleep until it is wanted, then help for as long as walks keep coming."""
    while wanted.wait() and not board.state[_STOP]:
        wanted.clear()
        member()
        if board.state[_STOP]:
            return


def _dismiss(board: _Board, helpers: list[tuple[threading.Thread, threading.Event]]) -> None:
    board.state[_STOP] = 1
    for thread, wanted in helpers:
        wanted.set()
        if thread is not threading.current_thread():
            thread.join()


class Team:
    """The calling thread and `threads - 1` helpers. One thread at a time may call `run`, or change `threads`."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        counters = zeros(_MAX_STEPS * (MAX_THREADS + 1) * _LINE, np.int64)  # only its beginning is ever touched
        self._board = _Board(zeros(2 * _LINE, np.int64), counters)
        self._leader = _Member(Step(_lead, self._board), 0)
        self._helpers: list[tuple[threading.Thread, threading.Event]] = []
        self.close = weakref.finalize(self, _dismiss, self._board, self._helpers)
        self._add_helpers()

    def _add_helpers(self) -> None:
        for index in range(len(self._helpers) + 1, self.threads):
            wanted = threading.Event()
            arguments = (_Member(Step(_help, self._board), index), wanted, self._board)
            thread = threading.Thread(target=_serve, args=arguments, name="npu-forward", daemon=True)
            thread.start()
            self._helpers.append((thread, wanted))

    def run(self, program: Program, first: int = 0, end: int | None = None) -> None:
        """Walk steps `first` to `end - 1`."""
        if self._process != os.getpid():  # threads do not survive a fork
            self._start()
        if len(self._helpers) < self.threads - 1:
            self._add_helpers()
        end = len(program.steps) if end is None else end
        state = self._board.state
        for start in range(first, end, _MAX_STEPS):
            state[_RECORDS] = program.address + start * RECORD * _CELL_BYTES
            state[_STEPS] = min(end - start, _MAX_STEPS)
            state[_THREADS] = self.threads
            for _, wanted in self._helpers[: self.threads - 1]:
                if not wanted.is_set():
                    wanted.set()
            self._leader()

    def run_steps(self, *steps: Step) -> None:
        self.run(Program(steps))
