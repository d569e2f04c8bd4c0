"""Plans each pass over kernel families and the CPU, and learns from the times that its launches report."""

from collections.abc import Iterable, Iterator, Sequence

from npu_forward.scheduler.costs import CPU, SAMPLES, CostBook, LaunchCosts, Shape
from npu_forward.scheduler.covers import Cover, Option, RouteSpan, choose, families_of
from npu_forward.scheduler.load import LoadWatch, Series
from npu_forward.scheduler.plans import PLAN_LIFE_MS, Demand, Forgone, Piece, Plan, Routes
from npu_forward.scheduler.pricing import Prices
from npu_forward.scheduler.probes import Circumstances, Probe, affordable, wanted_probes
from npu_forward.scheduler.sharing import Sharing, Timing

PROBE_SHARE = 0.015  # of the time; the rest of the 2% bound is for probes that cost more than expected


class Router:
    def __init__(self, routes: Routes, book: CostBook | None = None) -> None:
        self.routes, self.book = routes, book or CostBook()
        self.cuts: dict[Shape, tuple[int, ...]] = {}  # where each shape's launches may be divided; the caller's to set
        self.uploaded: dict[Shape, int] = {}  # how many columns of each matrix have earned their place on the device
        self.loaded: int | None = None  # the family that ran last
        self._load = LoadWatch()
        self._in_use: dict[Demand, Cover] = {}
        self._forgone: dict[Shape, float] = {}  # ms that each matrix has lost so far for want of an upload

    @property
    def switch_ms(self) -> float:
        return self.book.switch_ms if self.routes.has_contexts else 0.0

    def costs(self, shape: Shape) -> LaunchCosts:
        return self._costs_in(self.book.shapes, shape)

    def sharing(self, shape: Shape) -> Sharing:
        return Sharing(shape, self.cuts.get(shape, ()), self.costs(shape), self._costs_in(self.book.sides, shape))

    def prices(self, shape: Shape) -> Prices:
        return Prices(self.routes, self.sharing(shape))

    # Planning

    def plan(self, launches: Sequence[Demand]) -> Plan:
        """For a pass with these launches, in order. It serves every such pass until it expires."""
        plan, demands = Plan(expires=self.book.now + PLAN_LIFE_MS), list(dict.fromkeys(launches))
        chosen = self._choose(launches)
        for demand in demands:
            if demand in chosen:
                plan.covers[demand] = self._within_uploads(plan, demand, chosen[demand])
            elif self.routes.has_cpu:
                plan.covers[demand] = self.routes.on_cpu(demand.rows)
        self._add_probes(plan, demands)
        if plan.probes or len(chosen) < len(demands):  # the next pass will know more
            plan.expires = self.book.now
        return plan

    def options(self, demand: Demand) -> list[Option]:
        """The cheapest cover for each set of families, or none while a route that could serve is unmeasured."""
        return self.prices(demand.shape).options(demand.rows, self._in_use.get(demand, ()))

    def cheapest(self, demand: Demand) -> Cover | None:
        """For a pass with no other projection in it."""
        option = self._choose([demand]).get(demand)
        return option.cover if option else None

    def cover_for(self, plan: Plan, planned: Demand, rows: int) -> Cover | None:
        """For an expert, whose rows are known only within the pass and are at most those planned for."""
        demand = Demand(planned.shape, rows)
        if demand not in plan.covers and planned in plan.covers:
            if self.routes.has_contexts or self.routes.has_cpu:
                best = self._cheapest_at_hand(demand, families_of(plan.covers[planned]))
            else:
                best = min(self.options(demand), default=None)
            if best:
                plan.covers[demand] = best.cover
            elif self.routes.has_cpu:
                plan.covers[demand] = self.routes.on_cpu(rows)
        return plan.covers.get(demand)

    def pieces(self, demand: Demand, cover: Cover | None, resident: bool = True) -> Iterator[Piece]:
        """Launches for every row, by the rule if there is no cover. Record each one before asking for the next."""
        spans: Iterable[RouteSpan]
        if cover is None or not resident:
            spans = self.prices(demand.shape).by_rule(demand.rows, resident)
        else:
            spans = cover if cover[0].route == self.loaded else reversed(cover)
        first = 0
        for route, rows, step, cut in spans:
            end = first + rows
            for start in range(first, end, step):
                yield Piece(route, start, min(step, end - start), cut, is_timed=resident)
            first = end

    # Learning

    def retakes(self, shape: Shape, piece: Piece, timing: Timing | None) -> int:
        """How many more times to run a piece that has just run. Its `timing` is None if that meant nothing."""
        if timing is None or not piece.is_timed:
            return piece.samples
        if not self._switches_to(piece.route):
            return max(piece.samples - 1, 0)
        # A launch that changes context is a sample of the switch, so it needs its own cost to be known.
        is_unmeasured = self.costs(shape).cost(piece.route, piece.rows) is None
        return SAMPLES if is_unmeasured else piece.samples

    def record(self, shape: Shape, piece: Piece, timings: Sequence[Timing | None]) -> None:
        """The timing of a piece, and then those of its retakes."""
        has_switched = self._switches_to(piece.route)
        if piece.route != CPU:
            self.loaded = piece.route
        if not piece.is_timed:
            return
        for timing in filter(None, timings[1:] if has_switched else timings):
            self._record_launch(shape, piece, timing)
        if has_switched and timings[0] and not piece.cut:
            without_switch = self.costs(shape).cost(piece.route, piece.rows, typical=True)
            if without_switch is not None:
                self.book.record_switch(timings[0].ms - without_switch)

    def charge(self, plan: Plan, demand: Demand, ms: float, did_every_row: bool) -> None:
        """A demand's probes took this long. If they did every row, they stood in for the planned launch."""
        if demand in plan.on_credit:
            planned_ms = self.prices(demand.shape).of(plan.covers.get(demand, ())) or 0.0
            self.book.probe_credit -= max(ms - planned_ms, 0.0) if did_every_row else ms

    def forget_load(self) -> None:
        """Samples so far will not count as signs that the load has changed."""
        self._load = LoadWatch()

    def finish(self, plan: Plan, ms: float) -> None:
        """A pass of this plan took this long."""
        self.book.now += ms
        self.book.probe_credit += PROBE_SHARE * ms
        for shape, (saving, upload_ms) in plan.forgone.items():
            self._forgone[shape] = self._forgone.get(shape, 0.0) + saving
            if self._forgone[shape] + saving >= upload_ms:  # so that the next plan uploads it
                plan.expires = 0.0

    def _costs_in(self, table: dict[Shape, LaunchCosts], shape: Shape) -> LaunchCosts:
        if shape not in table:
            table[shape] = LaunchCosts(self.routes.narrow)
        return table[shape]

    def _switches_to(self, route: int) -> bool:
        return route != CPU and self.routes.has_contexts and self.loaded != route

    def _record_launch(self, shape: Shape, piece: Piece, timing: Timing) -> None:
        sharing, samples = self.sharing(shape), {piece.route: timing.ms}
        if piece.cut:
            samples = sharing.samples(piece.route, piece.rows, piece.cut, timing, is_probe=piece.samples > 0)
        for route, ms in samples.items():
            self._load.record(self.book, shape, Series(route, is_side=piece.cut > 0), piece.rows, ms)

    def _choose(self, launches: Sequence[Demand]) -> dict[Demand, Option]:
        """For the demands that are measured, with the changes of context between them counted."""
        options = {demand: self.options(demand) for demand in dict.fromkeys(launches)}
        measured = [demand for demand in options if options[demand]]
        numbers = {demand: number for number, demand in enumerate(measured)}
        order = [numbers[demand] for demand in launches if demand in numbers]
        chosen = choose(order, [options[demand] for demand in measured], self.switch_ms)
        return dict(zip(measured, chosen, strict=True))

    def _within_uploads(self, plan: Plan, demand: Demand, chosen: Option) -> Cover:
        """More columns go to the device once doing without them has lost as much time as the upload takes."""
        if not self.routes.has_cpu:
            return chosen.cover
        shape = demand.shape
        needed = max(span.device_outputs(shape.outputs) for span in chosen.cover)
        if needed > self.uploaded.get(shape, 0):
            meanwhile = self._cheapest_at_hand(demand, chosen.families)
            assert meanwhile is not None, "the CPU is always at hand"
            forgone = Forgone(max(meanwhile.ms - chosen.ms, 0.0), self.book.upload_ms(shape._replace(outputs=needed)))
            if self._forgone.get(shape, 0.0) + forgone.saving_ms < forgone.upload_ms:
                plan.forgone[shape] = max(forgone, plan.forgone.get(shape, forgone))
                return meanwhile.cover
            self.uploaded[shape], self._forgone[shape] = needed, 0.0
        self._in_use[demand] = chosen.cover
        return chosen.cover

    def _cheapest_at_hand(self, demand: Demand, families: tuple[int, ...]) -> Option | None:
        """The cheapest option that needs no upload, and no family but these."""
        shape, sharing = demand.shape, self.sharing(demand.shape)
        held = self.uploaded.get(shape, 0) if self.routes.has_cpu else shape.outputs
        prices = Prices(self.routes, sharing._replace(cuts=tuple(cut for cut in sharing.cuts if cut <= held)))
        options = prices.options(demand.rows, self._in_use.get(demand, ()), may_fill_device=held == shape.outputs)
        return next((option for option in options if set(option.families) <= set(families)), None)

    def _add_probes(self, plan: Plan, demands: list[Demand]) -> None:
        families = {family for cover in plan.covers.values() for family in families_of(cover)}
        pass_switches = self.switch_ms > 0 and len(families) > 1
        in_doubt = self._load.routes_in_doubt()
        wanted: list[Probe] = []
        for demand in demands:
            must_lend = self.routes.has_cpu and demand.shape not in self.uploaded
            upload_ms = self.book.upload_ms(demand.shape) if must_lend else 0.0
            around = Circumstances(self.book.now, self.switch_ms, pass_switches, upload_ms, in_doubt)
            wanted += wanted_probes(demand, plan.covers.get(demand, ()), self.prices(demand.shape), around)
        for probe in affordable(wanted, self.book.probe_credit):
            plan.probes.setdefault(probe.demand, []).append(probe.piece)
            if probe.price:
                plan.on_credit.add(probe.demand)
