"""The router on a virtual clock, against the best plan in hindsight, always-wide and the two-family rule.

    python -m benchmarks.routing

The machines here are made up. The figures say how well the router finds the best plan, not how fast any NPU is.
"""

import copy
import functools
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, replace

from npu_forward.scheduler.costs import CPU, Shape
from npu_forward.scheduler.router import Demand, Router, Routes

NARROW, WIDE = 16, 128
LAYERS = 16
# A layer's projections. Each has its own wide-to-narrow ratio, around the machine's, so neighbours can disagree.
LAYER = {Shape(2048, 3072): 1.0, Shape(2048, 2048): 0.85, Shape(2048, 16384): 1.15, Shape(8192, 2048): 1.05}
HEAD = Shape(2048, 49152)
NOISE, START_UP = 0.1, 3.4  # a launch's relative deviation; the factor on each route's first launch of a shape
# The CPU's cost for one row, as a share of a narrow launch, and for 128 rows, as a share of a wide one.
CPUS = {"faster": (0.5, 0.7), "faster for few rows": (0.5, 3.0), "slower": (1.3, 4.0)}
CHANGES = {"NPU x3": {"npu": 3}, "NPU /3": {"npu": 1 / 3}, "CPU x3": {"cpu": 3}, "wide x3": {"wide": 3}}
BURST = 4  # the factor on every launch while it lasts
WARM_UP, MEASURED = 150, 300  # passes


@dataclass(frozen=True)
class Machine:
    ratio: float
    switch_ms: float
    cpu_kind: str
    npu: float = 1.0  # factors on the costs
    wide: float = 1.0
    cpu: float = 1.0
    burst_ms: float = 0.0  # another program takes the machine for this long, then leaves it as long

    def cost(self, shape, route, rows):
        narrow = 0.11 + shape.megabytes / 20
        wide = narrow * self.ratio * LAYER.get(shape, 1.0)
        if route == CPU:
            one_row, wide_rows = CPUS[self.cpu_kind]
            return self.cpu * math.hypot(one_row * narrow, wide_rows * wide * rows / WIDE)
        return self.npu * (self.wide * wide if route == WIDE else narrow * (0.75 + 0.25 * rows / NARROW))


def demands_of(rows):
    return [Demand(shape, rows) for _ in range(LAYERS) for shape in LAYER] + [Demand(HEAD, 1)]


@functools.cache
def _ways(machine, shape, rows):
    """The least cost with each set of families, by trying every count of launches."""
    least = {}
    for wides in range(-(-rows // WIDE) + 1):
        left = max(rows - wides * WIDE, 0)
        ms = wides * machine.cost(shape, WIDE, WIDE)
        for narrows in itertools.count():
            families = frozenset([WIDE] * wides + [NARROW] * narrows)
            total = ms + (machine.cost(shape, CPU, left) if left else 0)
            least[families] = min(total, least.get(families, math.inf))
            if not left:
                break
            ms, left = ms + machine.cost(shape, NARROW, min(left, NARROW)), max(left - NARROW, 0)
    return least


@functools.cache
def best_in_hindsight(machine, rows):
    """The least that a pass can take, choosing launch by launch with the true costs, from the best first context."""
    ends = {NARROW: 0.0, WIDE: 0.0}  # by the context that is loaded
    for demand in demands_of(rows):
        before, ends = ends, dict.fromkeys(ends, math.inf)
        for (loaded, so_far), (families, ms) in itertools.product(before.items(), _ways(machine, *demand).items()):
            for order in itertools.permutations(families):
                path = (loaded, *order)
                switches = sum(one != other for one, other in itertools.pairwise(path))
                ends[path[-1]] = min(ends[path[-1]], so_far + ms + switches * machine.switch_ms)
    return min(ends.values())


class Simulation:
    """Drives a router as the launcher does. `policy` is "router", "rule" or "wide"."""

    def __init__(self, machine, policy="router", seed=0):
        self.machine, self._policy = machine, policy
        routes = Routes((NARROW, WIDE), NARROW, forced_split=False if policy == "wide" else None)
        if policy == "router":
            routes = routes._replace(has_cpu=True, has_contexts=True)
        self.router = Router(routes)
        self.ms, self.switches = 0.0, 0
        self.ms_by_route = Counter()  # in the layers
        self._random, self._started, self._loaded, self._plans = random.Random(seed), set(), None, {}

    def launch(self, shape, route, rows):
        ms = self.machine.cost(shape, route, rows) * max(self._random.gauss(1, NOISE), 0.1)
        if self.machine.burst_ms and self.ms // self.machine.burst_ms % 2:
            ms *= BURST
        if (shape, route) not in self._started:
            self._started.add((shape, route))
            ms *= START_UP
        if route not in (CPU, self._loaded):
            self._loaded, ms = route, ms + self.machine.switch_ms
            self.switches += 1
        self.ms += ms
        self.ms_by_route[route] += ms * (shape != HEAD)
        return ms

    def _run(self, shape, pieces):
        for piece in pieces:
            times = [self.launch(shape, piece.route, piece.rows)]
            for _ in range(self.router.retakes(shape, piece, times[0])):
                times.append(self.launch(shape, piece.route, piece.rows))
            self.router.record(shape, piece, times)

    def run_pass(self, rows):
        router, demands, started = self.router, demands_of(rows), self.ms
        plan = self._plans.get(rows)
        if plan is None or plan.expires <= router.book.now:
            plan = self._plans[rows] = router.plan(demands)
        for demand in demands:
            if self._policy != "router":
                self._run(demand.shape, router.pieces(demand, None))
                continue
            done = False
            if demand in plan.probes:
                before, probes = self.ms, router.take_probes(plan, demand)
                self._run(demand.shape, probes)
                done = any(probe.rows == demand.rows for probe in probes)
                router.charge(plan, demand, self.ms - before, done)
            if not done and plan.is_on_cpu(demand):
                self.launch(demand.shape, CPU, demand.rows)  # part of a walk, so the router never hears its time
            elif not done:
                self._run(demand.shape, router.pieces(demand, plan.covers[demand]))
        router.finish(plan, self.ms - started)

    def excess(self, warm_up=WARM_UP, measured=MEASURED):
        """Time over the best in hindsight, as a share of it, for passes of 1 to 512 rows of which a third decode."""
        mix = [max(round(2 ** self._random.uniform(-4, 9)), 1) for _ in range(warm_up + measured)]
        for rows in mix[:warm_up]:
            self.run_pass(rows)
        started = self.ms
        for rows in mix[warm_up:]:
            self.run_pass(rows)
        return (self.ms - started) / sum(best_in_hindsight(self.machine, rows) for rows in mix[warm_up:]) - 1

    def excess_after(self, change, measured=MEASURED):
        self.machine = replace(self.machine, **CHANGES[change])
        return self.excess(measured=measured)


MACHINES = [Machine(*each) for each in itertools.product((6.5, 2.7, 2.0), (0.0, 2.5), CPUS)]


def main():
    print("Time over the best plan in hindsight\n")
    print("| Wide / narrow | Switch, ms | CPU | Always wide | Two-family rule | Router | Router, after a change |")
    print("|---|---|---|---|---|---|---|")
    for machine in MACHINES:
        routed = Simulation(machine)
        figures = [Simulation(machine, "wide").excess(), Simulation(machine, "rule").excess(), routed.excess()]
        after = [copy.deepcopy(routed).excess_after(change) for change in CHANGES]
        cells = " | ".join(f"{figure:.1%}" for figure in [*figures, max(after)])
        print(f"| {machine.ratio} | {machine.switch_ms} | {machine.cpu_kind} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
