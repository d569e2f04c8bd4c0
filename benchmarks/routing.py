"""The router on a virtual clock, against the best plan in hindsight, always-wide and the two-family rule.

    python -m benchmarks.routing

The machines here are made up, and no launch is shared. The figures say how well the router finds the best plan, not how
fast any NPU is.
"""

import copy
import itertools
import math
from dataclasses import dataclass, replace

from benchmarks.virtual_clock import MEASURED, Simulation
from npu_forward.scheduler.costs import CPU, Shape
from npu_forward.scheduler.plans import Demand
from npu_forward.scheduler.sharing import Timing

NARROW, WIDE = 16, 128
LAYERS = 16
# A layer's projections. Each has its own wide-to-narrow ratio, around the machine's, so neighbours can disagree.
LAYER = {Shape(2048, 3072): 1.0, Shape(2048, 2048): 0.85, Shape(2048, 16384): 1.15, Shape(8192, 2048): 1.05}
HEAD = Shape(2048, 49152)
# The CPU's cost for one row, as a share of a narrow launch, and for 128 rows, as a share of a wide one.
CPUS = {"faster": (0.5, 0.7), "faster for few rows": (0.5, 3.0), "slower": (1.3, 4.0)}
CHANGES = {"NPU x3": {"npu": 3}, "NPU /3": {"npu": 1 / 3}, "CPU x3": {"cpu": 3}, "wide x3": {"wide": 3}}
BURST, BURST_MS = 4, 9000  # the factor on every launch while it lasts, and how long that is in the table


@dataclass(frozen=True)
class Machine:
    ratio: float
    switch_ms: float
    cpu_kind: str
    npu: float = 1.0  # factors on the costs
    wide: float = 1.0
    cpu: float = 1.0
    burst_ms: float = 0.0  # another program takes the machine for this long, then leaves it as long
    widths = (NARROW, WIDE)

    def cost(self, shape, route, rows):
        narrow = 0.11 + shape.megabytes / 20
        wide = narrow * self.ratio * LAYER.get(shape, 1.0)
        if route == CPU:
            one_row, wide_rows = CPUS[self.cpu_kind]
            return self.cpu * math.hypot(one_row * narrow, wide_rows * wide * rows / WIDE)
        return self.npu * (self.wide * wide if route == WIDE else narrow * (0.75 + 0.25 * rows / NARROW))

    def timing(self, shape, route, rows, cut, noise):
        return Timing(self.cost(shape, route, rows) * noise())

    def in_burst(self):
        return replace(self, npu=self.npu * BURST, cpu=self.cpu * BURST)

    def demands(self, rows):
        return [Demand(shape, rows) for shape in LAYER] * LAYERS + [Demand(HEAD, 1)]

    def cuts(self, shape):
        return ()

    def host_ms(self, rows):
        return 0.0


MACHINES = [Machine(*each) for each in itertools.product((6.5, 2.7, 2.0), (0.0, 2.5), CPUS)]


def excess_after(simulation, measured=MEASURED, **changes):
    """On a copy of it, whose machine has changed."""
    changed = copy.deepcopy(simulation)
    changed.machine = replace(changed.machine, **changes)
    return changed.excess(measured=measured)


def main():
    print("Time over the best plan in hindsight\n")
    print("| Wide / narrow | Switch, ms | CPU | Always wide | Two-family rule | Router | After a change | In bursts |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for machine in MACHINES:
        routed = Simulation(machine)
        figures = [Simulation(machine, "wide").excess(), Simulation(machine, "rule").excess(), routed.excess()]
        figures.append(max(excess_after(routed, **change) for change in CHANGES.values()))
        figures.append(excess_after(routed, burst_ms=BURST_MS))
        cells = " | ".join(f"{figure:.1%}" for figure in figures)
        print(f"| {machine.ratio} | {machine.switch_ms} | {machine.cpu_kind} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
