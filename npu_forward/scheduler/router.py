"""Plans each pass over kernel families and the CPU, and learns from the times that its launches report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_forward.scheduler.costs import CPU, SAMPLES, STALE_MS, CostBook, LaunchCosts, Shape
from npu_forward.scheduler.covers import Cover, Option, Share, cheapest_by_families, choose, covers, priced
from npu_forward.scheduler.split import Decision, Widths, blocks, decide

HYSTERESIS = 0.92  # beside a CPU, the cover in use is priced at this share of its cost
PROBE_SHARE = 0.015  # of the time; the rest of the 2% bound is for probes that cost more than expected
PLAN_LIFE_MS = 250.0


class Routes(NamedTuple):
    widths: tuple[int, ...]  # the rows that a launch of each family can carry, narrowest first
    narrow_rows: int  # a forced split walks by this many, which the narrowest family may pad
    has_cpu: bool = False
    has_contexts: bool = False  # whether it costs time to change family
    pays_for_padding: bool = True
    forced_split: bool | None = None


class Demand(NamedTuple):
    shape: Shape
    rows: int


class Piece(NamedTuple):
    """One launch. The caller times it, times it `Router.retakes` more times, and gives the times to `Router.record`."""

    route: int
    first: int  # row
    rows: int
    samples: int = 0  # that a probe wants of it
    is_timed: bool = True


@dataclass(slots=True)
class Plan:
    """What a pass does. A demand without a cover goes by the two-family rule, which measures as it goes."""

    expires: float
    covers: dict[Demand, Cover] = field(default_factory=dict)
    probes: dict[Demand, list[int]] = field(default_factory=dict)  # routes to measure, each taken off when done
    forgone: dict[Shape, float] = field(default_factory=dict)  # what an upload would save each weight in this pass

    def is_on_cpu(self, demand: Demand) -> bool:
        """Whether its rows go to the CPU in one piece, so that nothing needs to stop for them."""
        return self.covers.get(demand) == (Share(CPU, demand.rows, demand.rows),)


class _Probe(NamedTuple):
    price_per_age: float  # the lowest goes first
    price: float  # ms
    demand: Demand
    route: int


def _is_walked(cover: Cover) -> bool:
    return len(cover) == 1 and cover[0].route == CPU


def _patience(route_ms: float, planned_ms: float) -> float:
    """How long an abandoned route waits for a probe. Noise may have decided a close call, but not a wide gap."""
    if route_ms < 1.5 * planned_ms:
        return STALE_MS / 8
    return STALE_MS if route_ms < 4 * planned_ms else STALE_MS * 8


class Router:
    def __init__(self, routes: Routes, book: CostBook | None = None) -> None:
        self.routes, self.book = routes, book or CostBook()
        self.loaded: int | None = None  # the family that ran last
        self.in_use: dict[Demand, Cover] = {}
        self._savings: dict[Shape, float] = {}  # per weight, that staying on the CPU has forgone
        self._uploaded: set[Shape] = set()

    @property
    def switch_ms(self) -> float:
        return self.book.switch_ms if self.routes.has_contexts else 0.0

    def is_uploaded(self, shape: Shape) -> bool:
        """Whether weights of this shape have earned their place on the device."""
        return shape in self._uploaded

    def costs(self, shape: Shape) -> LaunchCosts:
        costs = self.book.shapes.get(shape)
        return costs or self.book.shapes.setdefault(shape, LaunchCosts(self.routes.widths[0]))

    def plan(self, launches: Sequence[Demand]) -> Plan:
        """For a pass with these launches, in order. It serves every such pass until it expires."""
        plan = Plan(expires=self.book.now + PLAN_LIFE_MS)
        options = {demand: self.options(demand) for demand in dict.fromkeys(launches)}
        numbers = {demand: number for number, demand in enumerate(filter(options.get, options))}
        order = [numbers[demand] for demand in launches if demand in numbers]
        chosen = dict(zip(numbers, choose(order, [options[each] for each in numbers], self.switch_ms), strict=True))
        for demand in options:
            option = chosen.get(demand)
            if option is None:
                plan.expires = self.book.now
            if option and not (self.routes.has_cpu and self._awaits_upload(plan, demand, option, options[demand])):
                plan.covers[demand] = self.in_use[demand] = option.cover
            elif self.routes.has_cpu:
                plan.covers[demand] = self._on_cpu(demand.rows)
        self._add_probes(plan, list(options))
        return plan

    def options(self, demand: Demand) -> list[Option]:
        """The cheapest cover for each set of families, or none while a route that could serve is unmeasured."""
        routes, costs = self.routes, self.costs(demand.shape)
        if any(costs.cost(route, self.fill(route, demand.rows)) is None for route in self._relevant(demand.rows)):
            return []
        in_use = self.in_use.get(demand) if routes.has_cpu else None
        margin_below = 0 if in_use else routes.widths[-1]  # the margin is the hysteresis of a first choice
        found = filter(None, (priced(cover, costs, margin_below, routes.has_cpu) for cover in self._covers(demand)))
        return cheapest_by_families(
            [option._replace(ms=option.ms * HYSTERESIS) if option.cover == in_use else option for option in found]
        )

    def cheapest(self, demand: Demand) -> Cover | None:
        """For a pass with no other projection in it."""
        options = self.options(demand)
        return choose([0], [options], self.switch_ms)[0].cover if options else None

    def decide(self, shape: Shape, rows: int, resident: bool = True) -> Decision:
        """The two-family rule, for a chunk that fits the widest family."""
        routes = self.routes
        walks = routes.forced_split and resident
        return decide(
            rows,
            Widths(routes.narrow_rows if walks else routes.widths[0], routes.widths[-1]),
            self.costs(shape),
            forced=routes.forced_split,
            resident=resident,
            pays_for_padding=routes.pays_for_padding,
        )

    def by_rule(self, demand: Demand, resident: bool = True) -> Iterator[Share]:
        """Chunk by chunk, so that each decision sees what the one before has measured."""
        narrow, wide = self.routes.widths[0], self.routes.widths[-1]
        step = self.fill(narrow, narrow) if resident else narrow
        for chunk in blocks(demand.rows, wide):
            split = self.decide(demand.shape, chunk, resident).split
            yield Share(narrow, chunk, step) if split else Share(wide, chunk, wide)

    def cover_for(self, plan: Plan, planned: Demand, rows: int) -> Cover | None:
        """For an expert, whose rows are known only within the pass and are at most those planned for."""
        demand = Demand(planned.shape, rows)
        if demand not in plan.covers and planned in plan.covers:
            allowed = {share.route for share in plan.covers[planned]}
            options = self.options(demand)
            if self.routes.has_contexts or self.routes.has_cpu:  # it brings no switch or upload of its own
                options = [option for option in options if allowed.issuperset(option.families)]
            if options or self.routes.has_cpu:
                plan.covers[demand] = options[0].cover if options else self._on_cpu(rows)
        return plan.covers.get(demand)

    def pieces(self, demand: Demand, cover: Cover | None, resident: bool = True) -> Iterator[Piece]:
        """Launches for every row, by the rule if there is no cover. Record each one before asking for the next."""
        if cover is None or not resident:
            shares: Iterator[Share] | Cover = self.by_rule(demand, resident)
        elif len(cover) > 1 and cover[0].route != self.loaded:
            shares = cover[::-1]
        else:
            shares = cover
        first = 0
        for route, rows, step in shares:
            end = first + rows
            for start in range(first, end, step):
                yield Piece(route, start, min(step, end - start), 0, resident)
            first = end

    def take_probes(self, plan: Plan, demand: Demand) -> list[Piece]:
        """Launches of a demand's first rows, on the routes that the plan wants measured.

        A family repeats its launch, since other weights of the shape may not be on the device. Repeats that would
        find the weights in the CPU's cache are left out, except narrow ones, which find them there in a split too.
        """
        routes, probes = self.routes, []
        for route in plan.probes.pop(demand):
            is_on_a_device = route != CPU and (routes.has_contexts or routes.has_cpu)
            repeats = is_on_a_device or route == routes.widths[0]
            probes.append(Piece(route, 0, self.fill(route, demand.rows), SAMPLES if repeats else 0))
        return probes

    def retakes(self, shape: Shape, piece: Piece, ms: float | None) -> int:
        """How many more times to run a piece that has just taken `ms`, which is None if its time meant nothing."""
        if ms is None or not piece.is_timed:
            return piece.samples
        if not self._switches_to(piece.route):
            return max(piece.samples - 1, 0)
        # A launch that changes context is a sample of the switch, so it needs its own cost to be known.
        is_unmeasured = self.costs(shape).cost(piece.route, piece.rows) is None
        return SAMPLES if is_unmeasured else piece.samples

    def record(self, shape: Shape, piece: Piece, times: Sequence[float | None]) -> None:
        """The time of a piece, and then those of its retakes."""
        route, _, rows, _, is_timed = piece
        has_switched = self._switches_to(route)
        if route != CPU:
            self.loaded = route
        if not is_timed:
            return
        costs = self.costs(shape)
        for ms in times[1:] if has_switched else times:
            if ms is not None:
                self.book.record(costs, route, rows, ms)
        if has_switched and times[0] is not None and (alone := costs.cost(route, rows, typical=True)) is not None:
            self.book.record_switch(times[0] - alone)

    def charge(self, plan: Plan, demand: Demand, ms: float, done: bool) -> None:
        """A probe took this long. If it did every row, it stood in for the planned launch."""
        planned = priced(plan.covers.get(demand, ()), self.costs(demand.shape))
        if planned and self.options(demand):
            self.book.probe_credit -= max(ms - planned.ms * done, 0.0)

    def finish(self, plan: Plan, ms: float) -> None:
        """A pass of this plan took this long."""
        self.book.now += ms
        self.book.probe_credit += PROBE_SHARE * ms
        for shape, saving in plan.forgone.items():
            self._savings[shape] = self._savings.get(shape, 0.0) + saving
            if self._repays(shape, saving):
                plan.expires = 0.0

    def fill(self, route: int, rows: int) -> int:
        """The rows of the first launch, if all go to this route."""
        routes = self.routes
        if routes.forced_split and route <= routes.widths[0]:
            return min(rows, routes.narrow_rows)
        return rows if route == CPU else min(rows, route)

    def _switches_to(self, route: int) -> bool:
        return route != CPU and self.routes.has_contexts and self.loaded != route

    def _on_cpu(self, rows: int) -> Cover:
        return (Share(CPU, rows, self.fill(CPU, rows)),)

    def _relevant(self, rows: int) -> list[int]:
        """The routes that must be measured before there is a choice."""
        routes = self.routes
        if routes.forced_split is None and routes.pays_for_padding:
            families = list(routes.widths[: 1 + sum(width < rows for width in routes.widths)])
        else:
            families = [routes.widths[0 if routes.forced_split or rows <= routes.widths[0] else -1]]
        return [CPU, *families] if routes.has_cpu else families

    def _covers(self, demand: Demand) -> Iterator[Cover]:
        routes = self.routes
        if routes.forced_split is not None or not routes.pays_for_padding:  # the width is fixed, not the device
            yield tuple(self.by_rule(demand))
            yield from [self._on_cpu(demand.rows)] * routes.has_cpu
            return
        narrow = routes.widths[0]
        for cover in covers(demand.rows, routes.widths, routes.has_cpu):
            # Rows that fit one narrow launch take a wider one only to avoid a switch.
            last = cover[-1]
            if routes.has_contexts or last.route <= narrow or (last.rows - 1) % last.step >= narrow:
                yield cover

    def _awaits_upload(self, plan: Plan, demand: Demand, chosen: Option, options: list[Option]) -> bool:
        """Weights go to the device once staying on the CPU has lost as much time as the upload takes."""
        shape = demand.shape
        if not chosen.families or shape in self._uploaded:
            return False
        saving = next(option.ms for option in options if not option.families) - chosen.ms
        if self._repays(shape, saving):
            self._uploaded.add(shape)
            return False
        plan.forgone[shape] = max(saving, plan.forgone.get(shape, 0.0))
        return True

    def _repays(self, shape: Shape, saving: float) -> bool:
        return self._savings.get(shape, 0.0) + saving >= self.book.upload_ms(shape)

    def _add_probes(self, plan: Plan, demands: list[Demand]) -> None:
        """The probes that are needed now come first. Then the stalest for their price, while the credit lasts."""
        routes = self.routes
        has_a_choice = routes.has_cpu or (routes.forced_split is None and len(routes.widths) > 1)
        if not has_a_choice:
            return
        families = {share.route for cover in plan.covers.values() for share in cover if share.route != CPU}
        pass_switches = bool(self.switch_ms) and len(families) > 1
        due: list[_Probe] = []
        for demand in demands:
            relevant = self._relevant(demand.rows)
            if len(relevant) == 1:
                continue
            cover = plan.covers.get(demand, ())
            for route in relevant:
                if self._needs_probe_now(demand, cover, route):
                    plan.probes.setdefault(demand, []).append(route)
                elif probe := self._due_probe(demand, cover, route, pass_switches):
                    due.append(probe)
        credit = self.book.probe_credit
        for probe in sorted(due):
            credit -= probe.price
            if credit < 0:
                break
            plan.probes.setdefault(probe.demand, []).append(probe.route)
        if plan.probes:
            plan.expires = self.book.now

    def _needs_probe_now(self, demand: Demand, cover: Cover, route: int) -> bool:
        routes, costs, rows = self.routes, self.costs(demand.shape), self.fill(route, demand.rows)
        if costs.cost(route, rows) is None:
            is_measured_by_the_rule = not routes.has_cpu and route in (routes.widths[0], routes.widths[-1])
            return not is_measured_by_the_rule
        # A walk times nothing. A probe of it is free, since it stands in for one of the walk's launches.
        return route == CPU and _is_walked(cover) and costs.age(CPU, rows, self.book.now) >= PLAN_LIFE_MS

    def _due_probe(self, demand: Demand, cover: Cover, route: int, pass_switches: bool) -> _Probe | None:
        """For a route that the pass itself will not measure, once its cost is old enough."""
        costs, rows = self.costs(demand.shape), self.fill(route, demand.rows)
        is_planned = any(share.route == route for share in cover)
        is_kept_fresh = (is_planned and not pass_switches) or (route == CPU and _is_walked(cover))
        cost = costs.cost(route, rows)
        if cost is None or is_kept_fresh:
            return None
        planned, age = priced(cover, costs), costs.age(route, rows, self.book.now)
        if age <= _patience(cost * math.ceil(demand.rows / rows), planned.ms if planned else 0.0):
            return None
        price = cost
        if route != CPU:
            launches = SAMPLES + 1 if self.switch_ms else SAMPLES  # the one that switches is no sample
            price = launches * cost + 2 * self.switch_ms
            if self.routes.has_cpu and demand.shape not in self._uploaded:
                price += self.book.upload_ms(demand.shape)
        return _Probe(price / age, price, demand, route)
