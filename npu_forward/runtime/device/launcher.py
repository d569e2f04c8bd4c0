"""Runs a program: host steps on the team, and each launch where and how the scheduler says."""

import copy
import mmap
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from npu_forward.errors import LaunchError
from npu_forward.kernels.backends.contract import Accelerator, Backend
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import Weights
from npu_forward.kernels.program.steps import Program
from npu_forward.kernels.program.team import Team
from npu_forward.log import logger
from npu_forward.runtime.device.launch_log import LaunchLog, cover_text
from npu_forward.scheduler.costs import CPU, Shape
from npu_forward.scheduler.covers import Cover
from npu_forward.scheduler.router import Demand, Piece, Plan, Router, Routes

if TYPE_CHECKING:
    from npu_forward.runtime.device.saved_costs import SavedCosts

_MS_BETWEEN_SAVES = 60_000
_MAX_SCHEDULES = 64  # of one program


def shape_of(weights: Weights) -> Shape:
    return Shape(weights.inputs, weights.outputs, weights.bits)


class _Stop(NamedTuple):
    """A launch that the walk stops for."""

    index_in_program: int
    step: Launch
    demand: Demand


class _Schedule(NamedTuple):
    plan: Plan
    stops: list[_Stop]
    walked: Counter[RowGroups]  # the other launches


class _Layout:
    """A program's launches. An expert's rows are known only within the pass; the others' before it."""

    def __init__(self, program: Program) -> None:
        self.launches = [(index, step) for index, step in enumerate(program.steps) if isinstance(step, Launch)]
        self.groups = Counter(step.groups for _, step in self.launches)
        self.known = [groups for groups in self.groups if len(groups.table) == 1]
        self.schedules: dict[tuple[int, ...], _Schedule] = {}

    def rows(self) -> tuple[int, ...]:
        return tuple([groups.count.item(0) and groups.table.item(2) for groups in self.known])

    def stops(self) -> Iterator[_Stop]:
        """Every launch. No expert can get more rows than the launch before had."""
        known, rows = dict(zip(self.known, self.rows(), strict=True)), 1
        for index, step in self.launches:
            rows = min(known.get(step.groups, rows), len(step.activations))
            yield _Stop(index, step, Demand(shape_of(step.weights), rows))


class Launcher:
    def __init__(
        self,
        team: Team,
        backend: Backend,
        forced_split: bool | None = None,
        *,
        beside_cpu: bool = False,
        saved: "SavedCosts | None" = None,
    ) -> None:
        """With `beside_cpu` the backend is an `Accelerator`, which gets the rows that it is faster for."""
        self.team, self.backend = team, backend
        self.failure: str | None = None  # why the accelerator is no longer used
        self.counts: Counter[str] = Counter()  # launches by route
        self._accelerator = cast(Accelerator, backend) if beside_cpu else None
        self._families = {family.physical_rows: family for family in reversed(backend.families)}
        self.names = {CPU: "cpu"} | {width: f"{backend.name}/{family.rows}" for width, family in self._families.items()}
        routes = Routes(
            tuple(sorted(self._families)),
            backend.families[0].rows,
            has_cpu=beside_cpu,
            has_contexts=backend.has_contexts,
            pays_for_padding=backend.pays_for_padding,
            forced_split=forced_split,
        )
        self.router = Router(routes, saved.load() if saved else None)
        self._saved, self._saved_when = saved, self.router.book.now
        self._log: LaunchLog | None = LaunchLog(self.names, costs_are_saved=bool(self.router.book.shapes))
        self._only_walks = not (backend.pays_for_padding or forced_split)
        self._layouts: WeakKeyDictionary[Program, _Layout] = WeakKeyDictionary()
        self._cpu_rows = RowGroups()
        self._cpu_programs: WeakKeyDictionary[Launch, Program] = WeakKeyDictionary()
        self._touched: set[Weights] = set()
        self._latest: dict[Shape, tuple[str, int, Cover | None]] = {}  # role, rows, cover

    def run(self, program: Program) -> None:
        layout = self._layouts.get(program)
        if layout is None:
            layout = self._layouts[program] = _Layout(program)
        if self._only_walks:
            self.team.run(program)  # nothing to decide, so Python stays out of the pass
            self._count_walked(layout.groups)
            return
        started, first = perf_counter(), 0
        plan, stops, walked = self._schedule(layout)
        for index, step, demand in stops:
            self.team.run(program, first, index)
            self._project(plan, step, demand)
            first = index + 1
        self.team.run(program, first)
        self._count_walked(walked)
        self.router.finish(plan, (perf_counter() - started) * 1e3)
        if self._log and self.router.book.now - self._saved_when > _MS_BETWEEN_SAVES:
            self._save_costs()

    def measure(self, step: Launch, route: int, rows: int) -> None:
        """Time a step's first rows on one route, if its weights can stay there."""
        weights = step.weights.matrices[0]
        if route == CPU or self._stays(weights):
            self._run_pieces([Piece(route, 0, rows)], shape_of(weights), step)

    def forget(self, weights: Weights) -> None:
        """Their model has closed."""
        for matrix in weights.matrices:
            self.backend.release(matrix)
            self._touched.discard(matrix)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Launches inside leave no trace in the costs, the counts or the log."""
        kept = self.router, self.counts, self._log, self._layouts, self._latest
        self.router, self.counts, self._log = copy.deepcopy(self.router), Counter(), None
        self._layouts, self._latest = WeakKeyDictionary(), {}
        try:
            yield
        finally:
            loaded = self.router.loaded
            self.router, self.counts, self._log, self._layouts, self._latest = kept
            self.router.loaded = loaded

    def describe(self) -> dict[str, Any]:
        """The measured costs and the launch counts, as JSON values. Any thread may call it."""
        book, routes = self.router.book, self.router.routes
        shapes = []
        for shape, (role, rows, cover) in list(self._latest.items()):
            by_route = dict(book.shapes[shape].routes) if shape in book.shapes else {}
            costs = [
                {"route": self.names[route], "rows": round(estimate.rows), "ms": estimate.ms}
                for route in sorted(by_route.keys() & self.names.keys())
                for _, estimate in sorted(dict(by_route[route]).items())
            ]
            last_plan = {"rows": rows, "plan": cover_text(cover, self.names)} if cover else None
            shapes.append({"role": role, **shape._asdict(), "costs": costs, "last_plan": last_plan})
        name = self.backend.name
        return {
            "backend": f"{name}+cpu" if self._accelerator else "cpu" if routes.has_cpu else name,
            "launches": dict(self.counts),
            "faults": getattr(self.backend, "faults", 0),
            "resident_bytes": getattr(self.backend, "resident_bytes", 0),
            "switch_ms": book.switch_ms if book.switches else None,
            "shapes": shapes,
        }

    def close(self) -> None:
        self._save_costs()
        self.backend.close()

    def _save_costs(self) -> None:
        self._saved_when = self.router.book.now
        if self._saved and self.router.book.shapes:
            self._saved.save(self.router.book)

    def _count_walked(self, walked: Counter[RowGroups]) -> None:
        if walked:
            self.counts["cpu"] += sum([groups.count.item(0) * steps for groups, steps in walked.items()])

    def _schedule(self, layout: _Layout) -> _Schedule:
        rows = layout.rows()
        schedule = layout.schedules.pop(rows, None)
        if schedule is None or schedule.plan.expires <= self.router.book.now:
            schedule = self._new_schedule(layout)
        layout.schedules[rows] = schedule
        if len(layout.schedules) > _MAX_SCHEDULES:
            del layout.schedules[next(iter(layout.schedules))]
        return schedule

    def _new_schedule(self, layout: _Layout) -> _Schedule:
        every, device = list(layout.stops()), self._accelerator
        is_resident = self.backend.is_resident
        stops = [stop for stop in every if stop.demand.rows and any(map(is_resident, stop.step.weights.matrices))]
        plan = self.router.plan([stop.demand for stop in stops])
        for demand, step in {stop.demand: stop.step for stop in stops}.items():
            cover, role = plan.covers.get(demand), step.weights.role
            self._latest[demand.shape] = role, demand.rows, cover
            if self._log and cover:
                self._log.note(self.router, demand, cover, role)
        if device is None:
            return _Schedule(plan, every, Counter())
        on_cpu = set(filter(plan.is_on_cpu, plan.covers))
        probed: dict[Demand, _Stop] = {}  # on weights that the device has already, if there are any
        for stop in stops:
            if stop.demand in plan.probes and device.holds(stop.step.weights.matrices[0]):
                probed[stop.demand] = stop
            elif stop.demand in plan.probes:
                probed.setdefault(stop.demand, stop)
        stops = [stop for stop in stops if stop.demand not in on_cpu or probed.get(stop.demand) is stop]
        return _Schedule(plan, stops, layout.groups - Counter(stop.step.groups for stop in stops))

    def _project(self, plan: Plan, step: Launch, planned: Demand) -> None:
        groups = step.groups.table[: step.groups.count.item(0)].tolist()
        if not self._only_walks:
            try:
                if not (planned in plan.probes and self._probe(plan, step, planned)):
                    for group in groups:
                        self._route(plan, step, planned, *group)
                return
            except LaunchError as error:
                if self._accelerator is None:
                    raise
                self.failure = f"the NPU is no longer used, and the CPU carries on: {error}"
            logger().warning(self.failure)
            self._only_walks, self._accelerator = True, None
            self.backend.close()
        self.team.run_steps(step)
        self.counts["cpu"] += len(groups)

    def _probe(self, plan: Plan, step: Launch, demand: Demand) -> bool:
        """Returns whether it did the step's work too. On experts it only borrows the buffers."""
        started, weights = perf_counter(), step.weights.matrices[0]
        needs_device = plan.probes[demand] != [CPU]
        lender = self._accelerator if self._accelerator and not self._accelerator.holds(weights) else None
        if needs_device and not self._stays(weights):
            return False
        probes = self.router.take_probes(plan, demand)
        self._run_pieces(probes, demand.shape, step)
        if lender and not self.router.is_uploaded(demand.shape):
            lender.release(weights)  # locked memory is kept only for weights that repay it
        is_one_matrix = step.groups.table.tolist() == [[0, 0, demand.rows]]
        done = is_one_matrix and any(probe.rows == demand.rows for probe in probes)
        self.router.charge(plan, demand, (perf_counter() - started) * 1e3, done)
        return done

    def _route(self, plan: Plan, step: Launch, planned: Demand, matrix: int, row: int, rows: int) -> None:
        router, weights = self.router, step.weights.matrices[matrix]
        demand = planned if rows == planned.rows else Demand(planned.shape, rows)
        cover = plan.covers.get(demand) or (router.cover_for(plan, planned, rows) if rows else None)
        if self._accelerator:
            if not cover or (cover[0].route != CPU and not self._stays(weights)):
                self._launch_on_cpu(step, matrix, row, rows)
                return
            resident = True
        else:
            resident = self.backend.is_resident(weights)
            if self._log and not (cover and resident):
                self._log.note(router, demand, None, weights.role, resident)
        self._run_pieces(router.pieces(demand, cover, resident), demand.shape, step, matrix, row)

    def _run_pieces(self, pieces: Iterable[Piece], shape: Shape, step: Launch, matrix: int = 0, row: int = 0) -> None:
        """The pieces' rows count from the step's `row`."""
        for piece in pieces:
            times = [self._launch(step, matrix, row, piece)]
            for _ in range(self.router.retakes(shape, piece, times[0])):
                times.append(self._launch(step, matrix, row, piece))
            self.router.record(shape, piece, times)

    def _stays(self, weights: Weights) -> bool:
        """Whether the weights are resident. Beside the CPU, this is what uploads them."""
        device = self._accelerator
        if device is None:
            return self.backend.is_resident(weights)
        if device.holds(weights):
            return True
        started = perf_counter()
        if uploaded := device.upload(weights):
            self.router.book.record_upload(shape_of(weights), (perf_counter() - started) * 1e3)
        return uploaded

    def _launch(self, step: Launch, matrix: int, row: int, piece: Piece) -> float | None:
        """Its time, or None if that means nothing."""
        weights, route, first, rows = step.weights.matrices[matrix], piece.route, row + piece.first, piece.rows
        if route == CPU:
            if weights not in self._touched:  # so that the time has no page faults in it
                self._touched.add(weights)
                weights.panels.reshape(-1)[:: mmap.PAGESIZE].max()
            return self._launch_on_cpu(step, matrix, first, rows)
        activations, sums = step.activations[first : first + rows], step.sums[first : first + rows]
        started = perf_counter()
        warm = self.backend.launch(self._families[route], weights, activations, sums)
        ms = (perf_counter() - started) * 1e3
        self.counts[self.names[route]] += 1
        return ms if warm else None

    def _launch_on_cpu(self, step: Launch, matrix: int, first: int, rows: int) -> float:
        """Some of a step's rows, in its own buffers."""
        program = self._cpu_programs.get(step)
        if program is None:
            part = Launch(step.weights, step.activations, step.sums, self._cpu_rows)
            program = self._cpu_programs[step] = Program([part])
        self._cpu_rows.count[0], self._cpu_rows.table[0] = rows > 0, (matrix, first, rows)
        started = perf_counter()
        self.team.run(program)
        ms = (perf_counter() - started) * 1e3
        self.counts["cpu"] += rows > 0
        return ms
