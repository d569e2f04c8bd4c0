"""What routing itself costs: for each launch on a device, and for decode on the CPU while a device is present.

python -m benchmarks.routing_overhead [-m MODEL]
"""

import argparse
import random
import statistics
import time
from types import SimpleNamespace

from benchmarks.cliff import pass_ms
from npu_forward import Engine
from npu_forward.kernels.backends.cpu import EmulateBackend
from npu_forward.kernels.backends.xdna.manifest import Limits
from npu_forward.runtime.device.launcher import Launcher
from npu_forward.runtime.device.npu import projection_shapes
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.scheduler.costs import CPU, Shape
from npu_forward.scheduler.sharing import Timing

MOST_MICROSECONDS = 20


class StandIn(EmulateBackend):
    """A device that has every weight. Its launches take `seconds` and compute nothing."""

    has_contexts = True
    seconds = 0.0
    is_warm = True  # it is its own flight

    def held_outputs(self, weights):
        return weights.outputs

    def cuts(self, weights):
        return tuple(Limits(input_step=128, output_step=256).cut_tiles(weights.inputs, weights.outputs))

    def start(self, family, weights, activations, sums):
        return self

    def wait(self):
        if self.seconds:
            time.sleep(self.seconds)

    def collect(self):
        pass


def priced_on_cpu(launch):
    """The CPU's launches do nothing either, but must not be seen to be free."""
    return lambda step, matrix, piece: Timing(1e6) if piece.route == CPU else launch(step, matrix, piece)


def microseconds_per_launch(forward, lengths):
    """With host steps and launches that do nothing, all that is left of a pass is planning and dispatch."""
    launcher = Launcher(SimpleNamespace(run=lambda *_: None), StandIn(None), beside_cpu=True)
    for shape in set(projection_shapes(forward.pack).values()):
        for power in range(9):
            launcher.router.costs(Shape(*shape)).record(CPU, 2**power, 1e6)
    launcher._dispatcher.launch = priced_on_cpu(launcher._dispatcher.launch)
    spent, run = [], launcher.run

    def timed_run(program):
        launches, started = launcher.counts.total(), time.perf_counter()
        run(program)
        spent.append((time.perf_counter() - started, launcher.counts.total() - launches))
        launcher.router.book.now += 50  # as if the pass had taken its time, so that plans expire

    forward.lease.launcher = SimpleNamespace(run=timed_run)
    for rows in lengths:
        pass_ms(forward, rows)
    seconds, launches = map(sum, zip(*spent[5:], strict=True))
    return seconds / launches * 1e6


def decode_ms(forward, launchers, rounds):
    cache, times = forward.new_cache(), [[] for _ in launchers]
    for _ in range(rounds):
        for forward.lease.launcher, each in zip(launchers, times, strict=True):
            started = time.perf_counter()
            forward.run([Chunk([1], cache, 1)])
            each.append((time.perf_counter() - started) * 1e3)
            cache.truncate(0)
    return [each[10:] for each in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with Engine.load(parser.parse_args().model, backend="cpu", weights="int8") as engine:
        forward = engine.batcher.forward
        plain, slow_device = forward.lease.launcher, StandIn(None)
        slow_device.seconds = 1e-3
        routed = Launcher(plain.team, slow_device, beside_cpu=True)
        alone, beside = decode_ms(forward, [plain, routed], 1000)
        for name, of in [("median", statistics.median), ("mean, with re-probes", statistics.mean)]:
            print(f"CPU decode, {name}: {of(alone):.3f} ms alone, {of(beside):.3f} ms beside a slower device")
        mixes = {"1 row": [1] * 300, "256 rows": [256] * 100, "a new length": random.sample(range(1, 257), 200)}
        for name, lengths in mixes.items():
            figure = microseconds_per_launch(forward, lengths)
            print(f"passes of {name}: {figure:.1f} microseconds of routing a launch (target: {MOST_MICROSECONDS})")
        forward.lease.launcher = plain


if __name__ == "__main__":
    main()
