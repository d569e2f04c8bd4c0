"""Runs a program: host steps on the team, and each launch where and how the scheduler says."""

import copy
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from npu_forward.errors import LaunchError
from npu_forward.kernels.backends.contract import Accelerator, Backend
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import PANEL, Weights
from npu_forward.kernels.program.steps import Program
from npu_forward.kernels.program.team import Team
from npu_forward.log import logger
from npu_forward.runtime.device.dispatch import Dispatcher, now_ms
from npu_forward.runtime.device.launch_log import LaunchLog
from npu_forward.runtime.device.layout import ProgramLayout, Schedule, Stop, shape_of
from npu_forward.runtime.device.route_report import Planned, RouteNames, SharedLaunch, Tally
from npu_forward.scheduler.costs import CPU, Shape
from npu_forward.scheduler.covers import Cover
from npu_forward.scheduler.plans import Demand, Piece, Plan, Routes
from npu_forward.scheduler.router import Router
from npu_forward.scheduler.sharing import Timing, cut_for_share

if TYPE_CHECKING:
    from npu_forward.runtime.device.saved_costs import SavedCosts

_MS_BETWEEN_SAVES = 60_000
_SECONDS_BETWEEN_FAULTS = 3600  # a device that fails again sooner than this is given up


class Launcher:
    def __init__(
        self,
        team: Team,
        backend: Backend,
        forced_split: bool | None = None,
        *,
        share: float | None = None,
        beside_cpu: bool = False,
        saved: "SavedCosts | None" = None,
    ) -> None:
        """With `beside_cpu` the backend is an `Accelerator`, which gets the rows and columns that it is worth giving.

        A `share` above 0 gives the backend that part of every launch instead, and 0 forbids dividing one.
        """
        self.team, self.backend, self.share = team, backend, share
        self.failure: str | None = None  # why the accelerator is no longer used
        self.faults = 0
        self._last_fault: float | None = None
        self._beside_cpu = beside_cpu
        self._accelerator = cast(Accelerator, backend) if beside_cpu else None
        self._dispatcher = Dispatcher(team, backend)
        self.names = RouteNames(backend.name, self._dispatcher.families)
        routes = Routes(
            tuple(sorted(self._dispatcher.families)),
            backend.families[0].rows,
            has_cpu=beside_cpu and not share,  # with a forced share, only the family is left to choose
            has_contexts=backend.has_contexts,
            pays_for_padding=backend.pays_for_padding,
            forced_split=forced_split,
        )
        self.router = Router(routes, saved.load() if saved else None)
        self._saved, self._saved_when = saved, self.router.book.now
        self._log: LaunchLog | None = LaunchLog(self.names, costs_are_saved=bool(self.router.book.shapes))
        self._only_walks = not (backend.pays_for_padding or forced_split)
        self._layouts: WeakKeyDictionary[Program, ProgramLayout] = WeakKeyDictionary()
        self._forced_cuts: dict[Shape, int] = {}
        self._tally = Tally()

    @property
    def counts(self) -> Counter[str]:
        """Launches by route."""
        return self._tally.counts

    def run(self, program: Program) -> None:
        layout = self._layouts.get(program)
        if layout is None:
            layout = self._layouts[program] = ProgramLayout(program)
        if self._only_walks:
            self.team.run(program)  # nothing to decide, so Python stays out of the pass
            self._count_walked(layout.groups)
            return
        started, first = now_ms(), 0
        schedule = layout.schedule(self.router.book.now) or self._new_schedule(layout)
        self._tally.planned.update(schedule.shown)
        for index, step, demand in schedule.stops:
            self.team.run(program, first, index)
            self._project(schedule, step, demand)
            first = index + 1
        self.team.run(program, first)
        self._count_walked(schedule.walked)
        self.router.finish(schedule.plan, now_ms() - started)
        if self._log and self.router.book.now - self._saved_when > _MS_BETWEEN_SAVES:
            self._save_costs()

    def measure(self, step: Launch, piece: Piece) -> None:
        """Time one launch of a step's first matrix, if its weights can stay on the device."""
        weights = step.weights.matrices[0]
        if piece.route == CPU or self._stays(weights, weights.outputs):
            self._learn_cuts(weights)
            self.router.forget_load()  # a survey measures everything, so nothing needs to be assumed
            self._run_pieces([piece], shape_of(weights), step)

    def forget(self, weights: Weights) -> None:
        """Their model has closed."""
        for matrix in weights.matrices:
            self.backend.release(matrix)
            self._dispatcher.forget(matrix)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Launches inside leave no trace in the costs, the counts or the log."""
        kept = self.router, self._tally, self._log, self._layouts
        self.router, self._tally, self._log = copy.deepcopy(self.router), Tally(), None
        self._layouts = WeakKeyDictionary()
        try:
            yield
        finally:
            loaded = self.router.loaded
            self.router, self._tally, self._log, self._layouts = kept
            self.router.loaded = loaded

    def describe(self) -> dict[str, Any]:
        """The measured costs and the launch counts, as JSON values. Any thread may call it."""
        book, name = self.router.book, self.backend.name
        if self._beside_cpu:
            name = f"{name}+cpu" if self._accelerator else "cpu"
        return {
            "backend": name,
            "launches": dict(self.counts),
            "faults": self.faults,
            "resident_bytes": getattr(self.backend, "resident_bytes", 0),
            "switch_ms": book.switch_ms if book.switches else None,
            "shapes": self._tally.shapes(book, self.names, is_share_forced=bool(self.share)),
        }

    def with_forced_cut(self, shape: Shape, cover: Cover) -> Cover:
        """A cover as it will run."""
        cut = self._forced_cuts.get(shape)
        return tuple(span._replace(cut=cut) for span in cover) if cut else cover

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

    # Before a pass

    def _new_schedule(self, layout: ProgramLayout) -> Schedule:
        every = list(layout.stops())
        routable = [stop for stop in every if stop.demand.rows and self._can_be_resident(stop.step)]
        one_of_each = {stop.demand: stop.step.weights for stop in routable}
        for weights in one_of_each.values():
            self._learn_cuts(weights)
        plan = self.router.plan([stop.demand for stop in routable])
        shown: dict[Shape, Planned] = {}
        for demand, weights in one_of_each.items():
            cover = plan.covers.get(demand)
            if cover:
                cover = self.with_forced_cut(demand.shape, cover)
                if self._log:
                    self._log.note(self.router, demand, cover, weights.role)
            if demand.shape not in shown or demand.rows > shown[demand.shape].rows:
                shown[demand.shape] = Planned(weights.role, demand.rows, cover)
        if self._accelerator:
            stops, probed = self._off_the_walk(plan, routable, self._accelerator)
        else:
            stops, probed = every, {stop.step for stop in routable if stop.demand in plan.probes}
        walked = layout.groups - Counter(stop.step.groups for stop in stops)
        schedule = Schedule(plan, stops, probed, walked, shown)
        layout.keep(schedule)
        return schedule

    def _can_be_resident(self, step: Launch) -> bool:
        return any(map(self.backend.is_resident, step.weights.matrices))

    def _learn_cuts(self, weights: Weights) -> None:
        shape = shape_of(weights)
        if self.share and shape not in self._forced_cuts:
            self._forced_cuts[shape] = cut_for_share(self.share, shape.outputs, self.backend.cuts(weights), PANEL)
        elif self.share is None and self._accelerator:
            self.router.cuts[shape] = self.backend.cuts(weights)

    @staticmethod
    def _off_the_walk(plan: Plan, stops: list[Stop], device: Accelerator) -> tuple[list[Stop], set[Launch]]:
        """The launches that need the device or are probed, and the latter: those that the device has most of."""
        probed = set()
        for demand in plan.probes:
            steps = [stop.step for stop in stops if stop.demand == demand]
            probed.add(max(steps, key=lambda step: device.held_outputs(step.weights.matrices[0])))
        on_cpu = set(filter(plan.is_on_cpu, plan.covers))
        return [stop for stop in stops if stop.demand not in on_cpu or stop.step in probed], probed

    # In a pass

    def _project(self, schedule: Schedule, step: Launch, planned: Demand) -> None:
        plan = schedule.plan
        groups = step.groups.table[: step.groups.count.item(0)].tolist()
        if not self._only_walks:
            try:
                is_done = step in schedule.probed and self._probe(plan, step, planned)
                if not is_done:
                    for matrix, row, rows in groups:
                        self._route(plan, step, planned, matrix, row, rows)
                return
            except LaunchError as error:
                if self._accelerator is None:
                    raise
                self.failure = f"the NPU is no longer used, and the CPU carries on: {error}"
            logger().warning(self.failure)
            self._only_walks, self._accelerator = True, None
            self._tally.planned.clear()
            self.backend.close()
        self.team.run_steps(step)
        self.counts["cpu"] += len(groups)

    def _probe(self, plan: Plan, step: Launch, demand: Demand) -> bool:
        """Runs the demand's probes, if they are still to do, and returns whether they did the step's work too.

        On experts they only borrow the buffers.
        """
        probes = plan.probes.get(demand)
        if not probes:
            return False
        started, weights = now_ms(), step.weights.matrices[0]
        is_lent = self._accelerator and not self.share and not self._accelerator.held_outputs(weights)
        needs_device = any(probe.route != CPU for probe in probes)
        if needs_device and not self._stays(weights, self._forced_cuts.get(demand.shape) or weights.outputs):
            return False
        self._run_pieces(plan.probes.pop(demand), demand.shape, step)
        if is_lent and demand.shape not in self.router.uploaded:
            self.backend.release(weights)  # locked memory is kept only for weights that repay it
        is_one_matrix = step.groups.table.tolist() == [[0, 0, demand.rows]]
        did_every_row = is_one_matrix and any(probe.rows == demand.rows for probe in probes)
        self.router.charge(plan, demand, now_ms() - started, did_every_row)
        return did_every_row

    def _route(self, plan: Plan, step: Launch, planned: Demand, matrix: int, row: int, rows: int) -> None:
        if not rows:
            return
        router, weights, shape = self.router, step.weights.matrices[matrix], planned.shape
        demand = Demand(shape, rows)
        cover = plan.covers.get(demand) or router.cover_for(plan, planned, rows)
        resident = True
        if self._accelerator is None:
            resident = self.backend.is_resident(weights)
        elif not self._stays(weights, self._device_outputs(shape, cover)):
            held = self._accelerator.held_outputs(weights)
            if not (cover and held):
                self._launch(step, matrix, Piece(CPU, row, rows))
                return
            # There is no room for more of its columns, so the device takes those that it has.
            cover = tuple(span._replace(cut=held) if span.route != CPU else span for span in cover)
        if self._log and not (cover and resident):
            self._log.note(router, demand, None, weights.role, resident)
        self._run_pieces(router.pieces(demand, cover, resident), shape, step, matrix, row)

    def _device_outputs(self, shape: Shape, cover: Cover | None) -> int:
        if cover and not self.share:
            return max([span.device_outputs(shape.outputs) for span in cover])
        return self._forced_cuts.get(shape) or shape.outputs

    def _stays(self, weights: Weights, outputs: int) -> bool:
        """Whether this many of the weights' columns are resident. Beside the CPU, this is what uploads them."""
        device = self._accelerator
        if device is None:
            return self.backend.is_resident(weights)
        if device.held_outputs(weights) >= outputs:
            return True
        started = now_ms()
        if not device.is_resident(weights) or not device.upload(weights, outputs):
            return False
        self.router.book.record_upload(Shape(weights.inputs, outputs), now_ms() - started)
        return True

    def _run_pieces(self, pieces: Iterable[Piece], shape: Shape, step: Launch, matrix: int = 0, row: int = 0) -> None:
        """The pieces' rows count from the step's `row`. The router sees a forced cut only in the route's cost."""
        forced_cut = self._forced_cuts.get(shape, 0)
        for piece in pieces:
            placed = piece
            if row or forced_cut:
                placed = piece._replace(first=row + piece.first, cut=forced_cut or piece.cut)
            timings = [self._launch(step, matrix, placed)]
            for _ in range(self.router.retakes(shape, piece, timings[0])):
                timings.append(self._launch(step, matrix, placed))
            self.router.record(shape, piece, timings)
            if placed.cut and timings[-1]:
                self._tally.shared[shape, piece.route] = SharedLaunch(piece.rows, placed.cut, timings[-1].ms)

    def _launch(self, step: Launch, matrix: int, piece: Piece) -> Timing | None:
        """Beside the CPU, the first fault in an hour is mended here."""
        try:
            timing = self._dispatcher.launch(step, matrix, piece)
        except LaunchError as error:
            if not self._forgives_fault():
                raise
            fault = str(error)
        else:
            self.counts[self.names.of(piece.route, piece.cut > 0)] += 1
            return timing
        # Out here, where no traceback keeps the old contexts alive.
        if piece.cut:
            self._launch(step, matrix, Piece(CPU, piece.first, piece.rows))
            logger().warning(f"{fault}; the CPU did its part of the launch, and its context will be rebuilt")
        else:
            self._launch(step, matrix, piece)
            logger().warning(f"{fault}; its context was rebuilt and the launch repeated")
        return None

    def _forgives_fault(self) -> bool:
        self.faults += 1
        previous, self._last_fault = self._last_fault, time.monotonic()
        return self._beside_cpu and (previous is None or self._last_fault - previous >= _SECONDS_BETWEEN_FAULTS)
