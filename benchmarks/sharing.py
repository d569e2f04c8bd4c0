"""Shared launches on a virtual clock, on machines modelled on other people's measurements of Ryzen AI chips.

    python -m benchmarks.sharing

No NPU was measured for this. The rates are estimates, and the rest says how well the router finds the best plan.
"""

import functools
import sys
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.virtual_clock import Simulation, best_in_hindsight, on_one_route, true_ms
from npu_forward.kernels.backends.xdna.manifest import Limits
from npu_forward.scheduler.costs import CPU, Shape
from npu_forward.scheduler.plans import Demand
from npu_forward.scheduler.sharing import Timing

PASS_ROWS = 256
MOST_OVER_HINDSIGHT, LEAST_GAIN_IF_MATCHED, MOST_OVER_CPU = 0.05, 1.5, 0.02
MATCHED = 1.25  # the faster device alone is at most this many times the slower

LAUNCH_FLOOR_MS = 0.11
CPU_TOPS = 6.5  # eight Zen 5 cores in a laptop's power budget
CPU_GB_S, NPU_GB_S, BUS_GB_S = 70, 50, 90  # what each reads alone, and what both can together
COPY_GB_S = 16  # to flush, copy and check a launch's rows and sums
BURST, BURST_MS = 3, 9000  # the factor on the CPU's times while another program runs, and how long it does


class Model(NamedTuple):
    name: str
    layers: int
    layer: tuple[Shape, ...]
    head: Shape
    host_ms_per_row: float  # for attention, norms and quantising, on eight cores


class Npu(NamedTuple):
    name: str
    output_step: int
    tops: tuple[float, float, float]  # of each family


SMALL = Model(
    "1.7B", 24, (Shape(2048, 6144), Shape(2048, 2048), Shape(2048, 16384), Shape(8192, 2048)), Shape(2048, 49152), 0.06
)
LARGE = Model(
    "8B", 32, (Shape(4096, 6144), Shape(4096, 4096), Shape(4096, 28672), Shape(14336, 4096)), Shape(4096, 128256), 0.15
)
# XDNA2's two wide families were measured on hardware. The other rates are guesses in proportion.
XDNA2, XDNA1 = Npu("XDNA2", 512, (5.0, 8.05, 10.3)), Npu("XDNA1", 256, (0.9, 1.4, 1.8))


@dataclass(frozen=True)
class Machine:
    model: Model
    npu: Npu
    throttle: float = 1.0  # the factor on both sides' times while both draw power
    cpu: float = 1.0  # the factor on the CPU's times
    burst_ms: float = 0.0
    widths = (64, 128, 256)
    switch_ms = 2.5

    def timing(self, shape, route, rows, cut, noise):
        if route == CPU:
            return Timing(self._cpu_ms(shape, rows) * noise())
        its_part = shape._replace(outputs=cut or shape.outputs)
        copying, device = self.copying_ms(its_part, rows) * noise(), self._device_ms(its_part, route) * noise()
        if not cut:
            return Timing(copying + device)
        the_rest = shape._replace(outputs=shape.outputs - cut)
        cpu = self._cpu_ms(the_rest, rows) * noise()
        # Both are slowed for as long as both run.
        wanted_gb_s = its_part.megabytes / device + the_rest.megabytes / cpu
        delay = min(cpu, device) * (self.throttle * max(wanted_gb_s / BUS_GB_S, 1.0) - 1)
        return Timing(copying + max(cpu, device) + delay, cpu + delay, max(device - cpu, 0.0))

    def copying_ms(self, shape, rows):
        return self.cpu * rows * (shape.inputs + 4 * shape.outputs) / COPY_GB_S / 1e6

    def in_burst(self):
        return replace(self, cpu=self.cpu * BURST)

    def demands(self, rows):
        return [Demand(shape, rows) for shape in self.model.layer] * self.model.layers + [Demand(self.model.head, 1)]

    def cuts(self, shape):
        return _cuts(shape, self.npu.output_step)

    def host_ms(self, rows):
        return self.cpu * rows * self.model.host_ms_per_row

    def _cpu_ms(self, shape, rows):
        return self.cpu * shape.megabytes * max(2 * rows / CPU_TOPS / 1e3, 1 / CPU_GB_S)

    def _device_ms(self, shape, family):
        tops = self.npu.tops[self.widths.index(family)]
        return LAUNCH_FLOOR_MS + shape.megabytes * max(2 * family / tops / 1e3, 1 / NPU_GB_S)


@functools.cache
def _cuts(shape, output_step):
    return tuple(Limits(input_step=128, output_step=output_step).cut_tiles(shape.inputs, shape.outputs))


MACHINES = [
    Machine(SMALL, XDNA2),
    Machine(LARGE, XDNA2),
    Machine(LARGE, XDNA2, throttle=1.15),
    Machine(SMALL, XDNA2, throttle=2.0),
    Machine(SMALL, XDNA1),
]


def ideal_overlap_ms(machine):
    """A bound on a pass walked as two halves of its rows, so that host steps and copying hide behind launches.

    It grants that neither side ever waits and that the columns divide freely, and leaves out contention for bandwidth.
    """
    half = PASS_ROWS // 2
    demands = machine.demands(half)[:-1]
    cpu = 2 * sum(true_ms(machine, shape, CPU, half) for shape, _ in demands)
    copying = 2 * sum(machine.copying_ms(shape, half) for shape, _ in demands)
    floors = 2 * len(demands) * LAUNCH_FLOOR_MS
    device = 2 * sum(true_ms(machine, shape, half, half) for shape, _ in demands) - copying - floors
    # Both finish together: host + share * copying + (1 - share) * cpu = floors + share * device.
    share = min((machine.host_ms(PASS_ROWS) + cpu - floors) / (device + cpu - copying), 1.0)
    return (floors + share * device) * machine.throttle + true_ms(machine, machine.model.head, CPU, 1)


class Run(NamedTuple):
    ms: float  # of a pass
    over_best: float  # the time over the best plan in hindsight, as a share of it
    over_cpu: float


def judged(simulation, lengths):
    ms, passes = simulation.run(lengths)
    cpu_alone = sum(on_one_route(machine, rows, CPU) for machine, rows in passes)
    return Run(ms / len(passes), ms / best_in_hindsight(passes) - 1, ms / cpu_alone - 1)


def runs_on(machine):
    """Each after a warm-up in which the weights earn their upload, which takes longest where wide passes are few."""
    runs = {}
    for work, rows, passes in [("prefill", PASS_ROWS, 150), ("decode", 1, 300)]:
        simulation = Simulation(machine)
        simulation.run([rows] * passes)
        runs[work] = judged(simulation, [rows] * passes)
    simulation = Simulation(machine)
    simulation.run(simulation.mix(1000, PASS_ROWS))
    runs["mixed"] = judged(simulation, simulation.mix(500, PASS_ROWS))
    simulation.machine = replace(machine, burst_ms=BURST_MS)
    runs["bursts"] = judged(simulation, simulation.mix(500, PASS_ROWS))
    return runs


def main():
    print("Estimated prefill in tokens/s, and then the time over the best plan in hindsight\n")
    headings = ["Model", "NPU", "Throttle", "CPU", "NPU, 128 rows", "NPU, 256 rows", "Both", "Gain", "Ideal overlap"]
    headings += ["Prefill", "Decode", "Mixed", "In bursts", "Worst against the CPU"]
    print(f"| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    misses = []
    for machine in MACHINES:
        name, runs = f"{machine.model.name} | {machine.npu.name} | {machine.throttle:g}", runs_on(machine)
        cpu, npu_128, npu_256 = (on_one_route(machine, PASS_ROWS, route) for route in (CPU, 128, 256))
        both, faster = runs["prefill"].ms, min(cpu, npu_256)
        overlap = best_in_hindsight([(machine, PASS_ROWS)]) / ideal_overlap_ms(machine) - 1
        over_cpu = max(run.over_cpu for run in runs.values())
        cells = [f"{PASS_ROWS / ms * 1e3:,.0f}" for ms in (cpu, npu_128, npu_256, both)]
        cells += [f"{faster / both:.2f}", f"{overlap:+.0%}", *(f"{run.over_best:.1%}" for run in runs.values())]
        print(f"| {name} | {' | '.join(cells)} | {over_cpu:+.1%} |", flush=True)
        for work, run in runs.items():
            if run.over_best > MOST_OVER_HINDSIGHT:
                misses.append(f"{name}: {work} takes {run.over_best:.1%} over the best plan")
        is_matched = max(cpu, npu_256) <= MATCHED * faster and machine.throttle < 2  # at 2, sharing can gain nothing
        if is_matched and faster / both < LEAST_GAIN_IF_MATCHED:
            misses.append(f"{name}: both are {faster / both:.2f} times the faster alone")
        if over_cpu > MOST_OVER_CPU:
            misses.append(f"{name}: {over_cpu:.1%} slower than the CPU alone")
    for miss in misses:
        print("MISSED:", miss)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
