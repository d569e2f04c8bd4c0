"""Shared launches in wall time: the real launcher and CPU kernel, beside a device that only takes time.

    python -m benchmarks.sharing_wall [--threads N] [--speed FACTOR]

The device uses no core. It is done after a modelled time, and its sums, which were computed beforehand, are then
copied and checked as an NPU's are. So this shows what the host loses, and nothing about contention or a real NPU.
"""

import argparse
import statistics
import sys
import time

import numpy as np

from benchmarks.sharing import LAUNCH_FLOOR_MS, PASS_ROWS, SMALL
from npu_forward.kernels.backends.contract import KernelFamily
from npu_forward.kernels.backends.cpu import CpuBackend
from npu_forward.kernels.backends.xdna.checksum import Checksums
from npu_forward.kernels.backends.xdna.manifest import Limits
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import Weights, tiled
from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.steps import Program
from npu_forward.kernels.program.team import Team
from npu_forward.machine import usable_cores
from npu_forward.runtime.device.launcher import Launcher

LAYERS, WARM_UP, ROUNDS = 2, 15, 21
LEAST_OF_COMBINED = 0.9
LIMITS = Limits(input_step=128, output_step=512)


class TimedFlight:
    is_warm = True

    def __init__(self, device, weights, activations, sums):
        self.device, self.weights, self.activations, self.sums = device, weights, activations, sums
        seconds = LAUNCH_FLOOR_MS / 1e3 + weights.inputs * sums.shape[1] * device.seconds_per_weight
        self.due = time.perf_counter() + seconds

    def wait(self):
        if (left := self.due - time.perf_counter()) > 0:
            time.sleep(left)

    def collect(self):
        results, check = self.device.results[self.weights], self.device.checks[self.weights][self.sums.shape[1]]
        address, stride = results.ctypes.data, results.shape[1]
        if not self.device.checksums.collect(address, stride, self.activations, check, self.sums, adds=False):
            raise AssertionError("the recorded sums are wrong")


class TimedDevice:
    name, families = "timed", (KernelFamily(PASS_ROWS, PASS_ROWS),)
    pays_for_padding, has_contexts = True, False

    def __init__(self, team, steps, seconds_per_weight):
        """The steps must hold their right sums."""
        self.seconds_per_weight, self.checksums = seconds_per_weight, Checksums(team, LIMITS.max_outputs)
        self.results = {step.weights: step.sums.copy() for step in steps}
        self.checks = {
            each: self.checksums.of(each.untiled(), [*self.cuts(each), each.outputs]) for each in self.results
        }
        self.staged = np.empty(max(step.activations.size for step in steps), np.int8)

    def is_resident(self, weights):
        return True

    def held_outputs(self, weights):
        return weights.outputs

    def cuts(self, weights):
        return tuple(LIMITS.cut_tiles(weights.inputs, weights.outputs))

    def start(self, family, weights, activations, sums):
        self.staged[: activations.size] = activations.reshape(-1)
        return TimedFlight(self, weights, activations, sums)


def layers():
    random, groups, steps = np.random.default_rng(0), RowGroups(), []
    groups.set_rows(PASS_ROWS)
    for number, (inputs, outputs, _) in enumerate(SMALL.layer * LAYERS):
        matrix = random.integers(-127, 128, (outputs, inputs), np.int8)
        weights = Weights(f"projection_{number}", tiled(matrix)[None], matrix.sum(axis=1, dtype=np.int32)[None])
        activations = random.integers(-127, 128, (PASS_ROWS, inputs), np.int8)
        steps.append(Launch(weights, activations, zeros((PASS_ROWS, outputs), np.int32), groups))
    return steps


def seconds(launcher, program):
    started = time.perf_counter()
    launcher.run(program)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--speed", type=float, default=1.0, help="the device's multiplying, as a multiple of the CPU's")
    options = parser.parse_args()
    team, steps = Team(options.threads), layers()
    program, on_cpu = Program(steps), Launcher(team, CpuBackend(team))
    cpu_seconds = min(seconds(on_cpu, program) for _ in range(5))
    weights = sum(step.weights.inputs * step.weights.outputs for step in steps)
    device = TimedDevice(team, steps, cpu_seconds / weights / options.speed)
    launchers = {"CPU": on_cpu, "device": Launcher(team, device), "both": Launcher(team, device, beside_cpu=True)}
    for _ in range(WARM_UP):
        launchers["both"].run(program)
    times = {name: [] for name in launchers}
    for _ in range(ROUNDS):
        for name, launcher in launchers.items():
            for step in steps:
                step.sums[:] = 0
            times[name].append(seconds(launcher, program))
            assert all((step.sums == device.results[step.weights]).all() for step in steps)
    rates = {name: PASS_ROWS / statistics.median(each) for name, each in times.items()}
    print(", ".join(f"{name}: {rate:,.0f} rows/s" for name, rate in rates.items()))
    print("plans:", ", ".join(shape["last_plan"]["plan"] for shape in launchers["both"].describe()["shapes"]))
    of_combined = rates["both"] / (rates["CPU"] + rates["device"])
    is_met = of_combined >= LEAST_OF_COMBINED
    print(
        "met:" if is_met else "MISSED:",
        f"{of_combined:.1%} of the two rates together (target: {LEAST_OF_COMBINED:.0%})",
    )
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
