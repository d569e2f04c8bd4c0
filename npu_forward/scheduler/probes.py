"""Which routes a pass should measure beyond those that it uses."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from npu_forward.scheduler.costs import CPU, SAMPLES, STALE_MS
from npu_forward.scheduler.covers import Cover
from npu_forward.scheduler.plans import PLAN_LIFE_MS, Demand, Piece
from npu_forward.scheduler.pricing import Prices
from npu_forward.scheduler.split import MARGIN

_LEAST_PATIENCE_MS = STALE_MS / 8


class Probe(NamedTuple):
    demand: Demand
    piece: Piece
    price: float = 0.0  # ms. One without a price cannot wait: there is no choice until it has run, or it is free.
    age: float = 0.0  # of the cost that it refreshes


class Circumstances(NamedTuple):
    now: float
    switch_ms: float
    pass_switches: bool  # whether the planned launches change context, so that their times say little
    upload_ms: float  # to lend the device a matrix of this shape, or 0 if it has one
    in_doubt: set[int]  # routes whose load may be about to change


def wanted_probes(demand: Demand, cover: Cover, prices: Prices, around: Circumstances) -> Iterator[Probe]:
    """For a demand that is planned as `cover`, which is empty if it goes by the two-family rule."""
    routes = prices.routes.relevant(demand.rows)
    if len(routes) == 1:
        return
    planner = _Planner(demand, cover, prices, around)
    for route in routes:
        yield from planner.alone(route)
        if route != CPU:
            yield from planner.shared(route)


def affordable(probes: list[Probe], credit: float) -> Iterator[Probe]:
    """Those that cannot wait. Then the stalest for their price, while the credit lasts."""
    yield from (probe for probe in probes if not probe.price)
    can_wait = [probe for probe in probes if probe.price]
    for probe in sorted(can_wait, key=lambda probe: probe.price / probe.age):
        credit -= probe.price
        if credit < 0:
            return
        yield probe


def _patience(route_ms: float, planned_ms: float) -> float:
    """How long an abandoned route waits for a probe. Noise may have decided a close call, but not a wide gap."""
    if route_ms < 1.5 * planned_ms:
        return _LEAST_PATIENCE_MS
    return STALE_MS if route_ms < 4 * planned_ms else STALE_MS * 8


class _Planner:
    """Each method gives one probe of a route, or none."""

    def __init__(self, demand: Demand, cover: Cover, prices: Prices, around: Circumstances) -> None:
        self._demand, self._cover, self._around = demand, cover, around
        self._routes, self._costs, self._sharing = prices.routes, prices.costs, prices.sharing
        self._planned_ms = prices.of(cover) or 0.0

    def alone(self, route: int) -> Iterator[Probe]:
        routes, piece = self._routes, self._piece(route)
        cost, age = self._costs.cost(route, piece.rows), self._costs.age(route, piece.rows, self._around.now)
        is_measured_by_the_rule = not routes.has_cpu and route in (routes.narrow, routes.wide)
        is_walked = route == CPU and [span.route for span in self._cover] == [CPU]
        is_planned = any(span.route == route and not span.cut for span in self._cover)
        if cost is None:
            if not is_measured_by_the_rule:
                yield Probe(self._demand, piece)
        elif is_walked:
            # A walk times nothing. A probe of it is free, since it stands in for one of the walk's launches.
            if age >= PLAN_LIFE_MS:
                yield Probe(self._demand, piece)
        elif not is_planned or self._around.pass_switches:
            yield from self._if_due(piece, cost, age)

    def shared(self, route: int) -> Iterator[Probe]:
        sharing, piece = self._sharing, self._piece(route)
        ideal = sharing.ideal(route, piece.rows)
        if ideal is None:
            return
        is_planned = any(span.route == route and span.cut for span in self._cover)
        could_win = ideal.ms * self._launches(piece) < MARGIN * self._planned_ms
        if not (is_planned or could_win):
            return
        best = sharing.best(route, piece.rows)
        if best is None:
            yield Probe(self._demand, piece._replace(cut=ideal.cut))
            return
        cut = best.cut
        if is_planned:  # its cost ages only while the device finishes first, unseen. A larger part shows its time.
            cut = min((larger for larger in sharing.cuts if larger > cut), default=cut)
        yield from self._if_due(piece._replace(cut=cut), best.ms, sharing.age(route, piece.rows, self._around.now))

    def _piece(self, route: int) -> Piece:
        """A launch of the demand's first rows.

        A family repeats its launch, since other weights of the shape may not be on the device. Repeats that would
        find the weights in the CPU's cache are left out, except narrow ones, which find them there in a split too.
        """
        routes = self._routes
        is_on_a_device = route != CPU and (routes.has_contexts or routes.has_cpu)
        samples = SAMPLES if is_on_a_device or route == routes.narrow else 0
        return Piece(route, 0, routes.fill(route, self._demand.rows), samples=samples)

    def _launches(self, piece: Piece) -> int:
        return math.ceil(self._demand.rows / piece.rows)

    def _if_due(self, piece: Piece, cost: float, age: float) -> Iterator[Probe]:
        patience = _patience(cost * self._launches(piece), self._planned_ms)
        if age <= (_LEAST_PATIENCE_MS if piece.route in self._around.in_doubt else patience):
            return
        price, switch_ms = cost, self._around.switch_ms
        if piece.route != CPU:
            launches = SAMPLES + 1 if switch_ms else SAMPLES  # the one that switches is no sample
            price = launches * cost + 2 * switch_ms + self._around.upload_ms
        yield Probe(self._demand, piece, price, age)
