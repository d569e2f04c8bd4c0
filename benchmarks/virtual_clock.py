"""Drives a router as the launcher does, on a modelled machine whose clock only launches move.

A machine has `widths`, `switch_ms`, `burst_ms`, `demands(rows)`, `cuts(shape)`, `host_ms(rows)`, `in_burst()` and
`timing(shape, route, rows, cut, noise)`, where `noise()` draws the factor on a time: for a shared launch, first
the copying's and then each side's.
"""

import functools
import itertools
import math
import random
from collections import Counter

from npu_forward.scheduler.costs import CPU
from npu_forward.scheduler.plans import Routes
from npu_forward.scheduler.router import Router
from npu_forward.scheduler.sharing import Timing

NOISE, START_UP = 0.1, 3.4  # a launch's relative deviation; the factor on each route's first launch of a shape
WARM_UP, MEASURED = 150, 300  # passes


def true_ms(machine, shape, route, rows, cut=0):
    """What a launch takes on average. A shared one waits for its slower side, so noise makes it longer."""
    if not cut:
        return machine.timing(shape, route, rows, cut, lambda: 1.0).ms
    draws = [(1.0, *sides) for sides in itertools.product((1 - NOISE, 1 + NOISE), repeat=2)]
    return sum(machine.timing(shape, route, rows, cut, iter(draw).__next__).ms for draw in draws) / len(draws)


@functools.cache
def _best_launch(machine, shape, family, rows):
    return min(true_ms(machine, shape, family, rows, cut) for cut in (0, *machine.cuts(shape)))


@functools.cache
def _ways(machine, shape, rows, widths):
    """The least cost with each set of families, by trying every count of launches and every cut."""
    if not rows or not widths:
        return {frozenset(): true_ms(machine, shape, CPU, rows) if rows else 0.0}
    least, width = dict(_ways(machine, shape, rows, widths[:-1])), widths[-1]
    taken = min(rows, width)
    first_ms = _best_launch(machine, shape, width, taken)
    for families, rest_ms in _ways(machine, shape, rows - taken, widths).items():
        with_it = families | {width}
        least[with_it] = min(first_ms + rest_ms, least.get(with_it, math.inf))
    return least


@functools.cache
def _moves(machine, demand):
    """The least that a projection takes, by the context that is loaded before it and after it."""
    least = {}
    for loaded, (families, ms) in itertools.product(machine.widths, _ways(machine, *demand, machine.widths).items()):
        for order in itertools.permutations(families):
            path = (loaded, *order)
            switches = sum(one != other for one, other in itertools.pairwise(path))
            move = loaded, path[-1]
            least[move] = min(ms + switches * machine.switch_ms, least.get(move, math.inf))
    return least


def _after(ends, moves):
    """`ends` are the least times so far, by the context that is loaded."""
    after = dict.fromkeys(ends, math.inf)
    for (loaded, left), ms in moves.items():
        after[left] = min(after[left], ends[loaded] + ms)
    return after


@functools.cache
def _pass_moves(machine, rows):
    moves = {}
    for loaded in machine.widths:
        ends = dict.fromkeys(machine.widths, math.inf) | {loaded: machine.host_ms(rows)}
        for demand in machine.demands(rows):
            ends = _after(ends, _moves(machine, demand))
        moves |= {(loaded, left): ms for left, ms in ends.items()}
    return moves


def best_in_hindsight(passes):
    """The least that these (machine, rows) can take, choosing launch by launch with the true costs and the future."""
    ends = dict.fromkeys(passes[0][0].widths, 0.0)
    for machine, rows in passes:
        ends = _after(ends, _pass_moves(machine, rows))
    return min(ends.values())


@functools.cache
def on_one_route(machine, rows, route):
    """A pass whose launches all go to the CPU, or all to one family."""
    step = rows if route == CPU else route
    launches = [
        (shape, min(step, count - first)) for shape, count in machine.demands(rows) for first in range(0, count, step)
    ]
    return sum(true_ms(machine, shape, route, count) for shape, count in launches) + machine.host_ms(rows)


class Simulation:
    """`policy` is "router", "rule" or "wide". A probe pays for the matrix that it borrows; other uploads are free."""

    def __init__(self, machine, policy="router", seed=0):
        self.machine, self._policy = machine, policy
        routes = Routes(machine.widths, machine.widths[0], forced_split=False if policy == "wide" else None)
        if policy == "router":
            routes = routes._replace(has_cpu=True, has_contexts=True)
        self.router = Router(routes)
        self.router.cuts = {demand.shape: machine.cuts(demand.shape) for demand in machine.demands(1)}
        self.ms, self.switches = 0.0, 0
        self.ms_by_route = Counter()  # of launches with more than one row
        self.passes = []  # each one's rows, and the machine as it then was
        self._random, self._started, self._loaded, self._plans = random.Random(seed), set(), None, {}

    def run_pass(self, rows):
        machine, router, started = self.machine, self.router, self.ms
        is_in_burst = machine.burst_ms and self.ms // machine.burst_ms % 2
        self.passes.append((machine.in_burst() if is_in_burst else machine, rows))
        demands, plan = machine.demands(rows), self._plans.get(rows)
        if plan is None or plan.expires <= router.book.now:
            plan = self._plans[rows] = router.plan(demands)
        for demand in demands:
            if self._policy != "router":
                self._run(demand.shape, router.pieces(demand, None))
            elif demand in plan.probes and self._probe(plan, demand):
                continue
            elif plan.is_on_cpu(demand):
                self._launch(demand.shape, CPU, demand.rows)  # part of a walk, so the router never hears its time
            else:
                self._run(demand.shape, router.pieces(demand, plan.covers[demand]))
        self.ms += self.passes[-1][0].host_ms(rows)
        router.finish(plan, self.ms - started)

    def run(self, lengths):
        """The time that these passes take, and each one's machine and rows."""
        started, first = self.ms, len(self.passes)
        for rows in lengths:
            self.run_pass(rows)
        return self.ms - started, self.passes[first:]

    def mix(self, passes, most_rows=512):
        """Lengths of which about a third decode, and the rest are spread evenly over the powers of two."""
        return [max(round(2 ** self._random.uniform(-4, math.log2(most_rows))), 1) for _ in range(passes)]

    def excess(self, warm_up=WARM_UP, measured=MEASURED, most_rows=512):
        """Time over the best in hindsight, as a share of it."""
        self.run(self.mix(warm_up, most_rows))
        ms, passes = self.run(self.mix(measured, most_rows))
        return ms / best_in_hindsight(passes) - 1

    def _probe(self, plan, demand):
        started, probes = self.ms, plan.probes.pop(demand)
        if demand.shape not in self.router.uploaded and any(probe.route != CPU for probe in probes):
            self.ms += self.router.book.upload_ms(demand.shape)
        self._run(demand.shape, probes)
        did_every_row = any(probe.rows == demand.rows for probe in probes)
        self.router.charge(plan, demand, self.ms - started, did_every_row)
        return did_every_row

    def _run(self, shape, pieces):
        for piece in pieces:
            timings = [self._launch(shape, piece.route, piece.rows, piece.cut)]
            for _ in range(self.router.retakes(shape, piece, timings[0])):
                timings.append(self._launch(shape, piece.route, piece.rows, piece.cut))
            self.router.record(shape, piece, timings)

    def _launch(self, shape, route, rows, cut=0):
        machine = self.passes[-1][0]
        timing = machine.timing(shape, route, rows, cut, lambda: max(self._random.gauss(1, NOISE), 0.1))
        if (shape, route) not in self._started:
            self._started.add((shape, route))
            timing = Timing(*(ms * START_UP for ms in timing))
        if route not in (CPU, self._loaded):
            self._loaded, timing = route, timing._replace(ms=timing.ms + machine.switch_ms)
            self.switches += 1
        self.ms += timing.ms
        if rows > 1:
            self.ms_by_route[route] += timing.ms
        return timing
