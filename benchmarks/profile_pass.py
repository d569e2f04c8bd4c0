"""Where a pass spends its time on `cpu`, by kernel. Steps are timed one at a time, which adds about 2 µs to each."""

import argparse
import time
from collections import Counter
from unittest.mock import patch

import numpy as np

from npu_forward import Engine
from npu_forward.kernels.launch.gemm import Launch
from npu_forward.kernels.program.steps import Program
from npu_forward.runtime.cache.pages import MAX_ROWS
from npu_forward.runtime.models.decoder.forward import ForwardPass
from npu_forward.runtime.models.decoder.mixer import Chunk

ROUNDS = 5


def random_tokens(count: int) -> list[int]:
    return np.random.default_rng(count).integers(1000, size=count).tolist()


def chunk_at_depth(forward: ForwardPass, rows: int, depth: int) -> Chunk:
    cache = forward.new_cache()
    while cache.position < depth:
        forward.run([Chunk(random_tokens(min(depth - cache.position, MAX_ROWS)), cache, wanted=0)])
    return Chunk(random_tokens(rows), cache)


def time_pass(forward: ForwardPass, chunks: list[Chunk]) -> float:
    """Runs the pass, and takes its tokens out of the caches again."""
    started = time.perf_counter()
    forward.run(chunks)
    seconds = time.perf_counter() - started
    for chunk in chunks:
        chunk.cache.truncate(chunk.cache.position - len(chunk.tokens))
    return seconds


def time_steps(forward: ForwardPass, chunks: list[Chunk]) -> Counter[str]:
    launcher = forward.lease.launcher
    seconds: Counter[str] = Counter()

    def run_stepwise(program: Program) -> None:
        for index, step in enumerate(program.steps):
            name = step.weights.role if isinstance(step, Launch) else step.name
            started = time.perf_counter()
            launcher.team.run(program, index, index + 1)
            seconds[name] += time.perf_counter() - started

    with patch.object(launcher, "run", run_stepwise):
        time_pass(forward, chunks)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("passes", nargs="+", help="ROWS:DEPTH[:STREAMS], such as 256:1024 or 1:17:8")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    forward = Engine.load(given.model, backend="cpu", weights=given.weights, threads=given.threads).batcher.forward
    for description in given.passes:
        rows, depth, *rest = map(int, description.split(":"))
        streams = rest[0] if rest else 1
        chunks = [chunk_at_depth(forward, rows, depth) for _ in range(streams)]
        whole = min(time_pass(forward, chunks) for _ in range(ROUNDS))
        profile = min((time_steps(forward, chunks) for _ in range(ROUNDS)), key=Counter.total)
        parts = ", ".join(f"{name} {seconds * 1e3:.2f}" for name, seconds in profile.most_common())
        print(f"{description}: {whole * 1e3:.2f} ms whole; {parts}")


if __name__ == "__main__":
    main()
