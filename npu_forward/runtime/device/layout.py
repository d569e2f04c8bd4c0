"""A program's launches as the scheduler sees them, and the schedules that were made for it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import Weights
from npu_forward.kernels.program.steps import Program
from npu_forward.runtime.device.route_report import Planned
from npu_forward.scheduler.costs import Shape
from npu_forward.scheduler.plans import Demand, Plan

_MAX_SCHEDULES = 64  # of one program


def shape_of(weights: Weights) -> Shape:
    return Shape(weights.inputs, weights.outputs, weights.bits)


class Stop(NamedTuple):
    """A launch that the walk stops for."""

    index_in_program: int
    step: Launch
    demand: Demand


class Schedule(NamedTuple):
    plan: Plan
    stops: list[Stop]
    probed: set[Launch]  # the stops that may run their demand's probes
    walked: Counter[RowGroups]  # the launches that are no stop
    shown: dict[Shape, Planned]


class ProgramLayout:
    """An expert's rows are known only within the pass; the other launches' before it."""

    def __init__(self, program: Program) -> None:
        self._launches = [(index, step) for index, step in enumerate(program.steps) if isinstance(step, Launch)]
        self.groups = Counter(step.groups for _, step in self._launches)
        self._known = [groups for groups in self.groups if len(groups.table) == 1]
        self._schedules: dict[tuple[int, ...], Schedule] = {}  # by the known rows; the least recently used first

    def stops(self) -> Iterator[Stop]:
        """Every launch of the pass that is filled in. No expert can get more rows than the launch before had."""
        known, rows = dict(zip(self._known, self._rows(), strict=True)), 1
        for index, step in self._launches:
            rows = min(known.get(step.groups, rows), len(step.activations))
            yield Stop(index, step, Demand(shape_of(step.weights), rows))

    def schedule(self, now: float) -> Schedule | None:
        """The one for the pass that is filled in, unless it has expired."""
        rows = self._rows()
        schedule = self._schedules.pop(rows, None)
        if schedule is None or schedule.plan.expires <= now:
            return None
        self._schedules[rows] = schedule
        return schedule

    def keep(self, schedule: Schedule) -> None:
        self._schedules[self._rows()] = schedule
        if len(self._schedules) > _MAX_SCHEDULES:
            del self._schedules[next(iter(self._schedules))]

    def _rows(self) -> tuple[int, ...]:
        return tuple([groups.table.item(0, 2) if groups.count.item(0) else 0 for groups in self._known])
