"""Where a pass spends its time on `cpu`, by kernel. Steps are timed one at a time, which adds about 2 µs to each."""

import argparse
import time
from collections import Counter

import numpy as np

from npu_forward import Engine
from npu_forward.kernels.launch.gemm import Launch
from npu_forward.kernels.program.steps import Program
from npu_forward.runtime.cache.pages import MAX_ROWS
from npu_forward.runtime.models.decoder.mixer import Chunk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("passes", nargs="+", help="ROWS:DEPTH[:STREAMS], such as 256:1024 or 1:17:8")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    forward = Engine.load(given.model, backend="cpu", weights=given.weights, threads=given.threads).batcher.forward
    launcher, random = forward.lease.launcher, np.random.default_rng(0)
    for description in given.passes:
        rows, depth, streams = (*map(int, description.split(":")), 1)[:3]
        chunks = [Chunk(random.integers(1000, size=rows).tolist(), forward.new_cache()) for _ in range(streams)]
        for chunk in chunks:
            while missing := min(depth - chunk.cache.position, MAX_ROWS):
                forward.run([Chunk(random.integers(1000, size=missing).tolist(), chunk.cache, 0)])
        profiles: list[Counter[str]] = []

        def run_stepwise(program: Program, profiles: list[Counter[str]] = profiles) -> None:
            profiles.append(Counter())
            for index, step in enumerate(program.steps):
                started = time.perf_counter()
                launcher.team.run(program, index, index + 1)
                name = step.weights.role if isinstance(step, Launch) else step.name
                profiles[-1][name] += time.perf_counter() - started

        whole = []
        for run in (launcher.run, run_stepwise) * 5:
            launcher.run = run
            started = time.perf_counter()
            forward.run(chunks)
            whole.append(time.perf_counter() - started)
            for chunk in chunks:
                chunk.cache.truncate(depth)
        del launcher.run
        parts = ", ".join(
            f"{name} {seconds * 1e3:.2f}" for name, seconds in min(profiles, key=Counter.total).most_common()
        )
        print(f"{description}: {min(whole[::2]) * 1e3:.2f} ms whole; {parts}")


if __name__ == "__main__":
    main()
