"""Runs one launch and times it: on the CPU, on the backend, or on both at once."""

import mmap
from time import perf_counter
from weakref import WeakKeyDictionary

from npu_forward.kernels.backends.contract import Backend, Flight
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import Weights
from npu_forward.kernels.program.steps import Program
from npu_forward.kernels.program.team import Team
from npu_forward.scheduler.costs import CPU
from npu_forward.scheduler.plans import Piece
from npu_forward.scheduler.sharing import Timing


def now_ms() -> float:
    return perf_counter() * 1e3


class Dispatcher:
    def __init__(self, team: Team, backend: Backend) -> None:
        self._team, self._backend = team, backend
        self.families = {family.physical_rows: family for family in reversed(backend.families)}
        self._cpu_rows = RowGroups()
        self._cpu_programs: WeakKeyDictionary[Launch, dict[int, Program]] = WeakKeyDictionary()  # by first column
        self._touched: set[Weights] = set()

    def launch(self, step: Launch, matrix: int, piece: Piece) -> Timing | None:
        """A piece of a step, in the step's own buffers. Gives None if its time means nothing."""
        weights = step.weights.matrices[matrix]
        if piece.route == CPU:
            program = self._cpu_program(step, matrix, piece)
            started = now_ms()
            self._team.run(program)
            return Timing(now_ms() - started)
        cpu_part = self._cpu_program(step, matrix, piece) if piece.cut else None
        rows = slice(piece.first, piece.first + piece.rows)
        sums = step.sums[rows, : piece.cut or weights.outputs]
        started = now_ms()
        flight = self._backend.start(self.families[piece.route], weights, step.activations[rows], sums)
        cpu_ms, waited_ms = self._meanwhile(flight, cpu_part)
        flight.collect()
        return Timing(now_ms() - started, cpu_ms, waited_ms) if flight.is_warm else None

    def forget(self, weights: Weights) -> None:
        self._touched.discard(weights)

    def _meanwhile(self, flight: Flight, cpu_part: Program | None) -> tuple[float, float]:
        """The CPU's part and then the wait, since pyxrt's wait holds the GIL. Gives the time of each."""
        try:
            started = now_ms()
            if cpu_part:
                self._team.run(cpu_part)
            finished = now_ms()
        finally:
            flight.wait()  # a run that is never waited for can never be freed
        return finished - started, now_ms() - finished

    def _cpu_program(self, step: Launch, matrix: int, piece: Piece) -> Program:
        """For the piece's rows, and the columns from its cut on."""
        weights = step.weights.matrices[matrix]
        if weights not in self._touched:  # so that the time has no page faults in it
            self._touched.add(weights)
            weights.panels.reshape(-1)[:: mmap.PAGESIZE].max()
        programs = self._cpu_programs.get(step)
        if programs is None:
            programs = self._cpu_programs[step] = {}
        if piece.cut not in programs:
            part = Launch(step.weights, step.activations, step.sums, self._cpu_rows, first_output=piece.cut)
            programs[piece.cut] = Program([part])
        self._cpu_rows.count[0] = 1
        self._cpu_rows.table[0] = matrix, piece.first, piece.rows
        return programs[piece.cut]
