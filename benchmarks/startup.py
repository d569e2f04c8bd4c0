"""npu-run from the outside: the first run's compile, a warm run as a whole process, and peak memory."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from npu_forward import Engine
from npu_forward.kernels.attention.pages import BLOCK

NPU_RUN = Path(sys.executable).with_name("npu-run")


def process_seconds(command: Path, arguments: list[str], **variables: str) -> float:
    started = time.perf_counter()
    subprocess.run(
        [command, *arguments], stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | variables, check=True
    )
    return time.perf_counter() - started


def peak_bytes(arguments: list[str]) -> int:
    """Linux's own high-water mark. A finished process no longer shows it, so it is read after every token."""
    peak = 0
    with subprocess.Popen(
        [NPU_RUN, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        while run.stdout.read1():
            for line in Path(f"/proc/{run.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM"):
                    peak = int(line.split()[1]) * 1024
    if run.returncode:
        sys.exit("npu-run failed")
    return peak


def median_and_range(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def report_warm_runs(arguments: list[str], beside: Path | None, rounds: int) -> None:
    if beside:
        process_seconds(beside, arguments)  # it may have kernels to compile
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(process_seconds(NPU_RUN, arguments))
        if beside:
            theirs.append(process_seconds(beside, arguments))
    print(f"one token, warm: {median_and_range(ours)} s")
    if beside:
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        print(f"{beside}: {median_and_range(theirs)} s; ratio {median_and_range(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="of the prompt whose memory is measured")
    parser.add_argument("--skip-compile", action="store_true")
    parser.add_argument("--beside", type=Path, help="the npu-run of another installation, to take turns with")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    with Engine.load(given.model) as engine:
        forward = engine.batcher.forward
        pack = engine.pack.manifest.size
        cache = (given.tokens // BLOCK + 1) * forward.layers * forward.pool.page_bytes

    one_token = ["-m", given.model, "-n", "1", "Why is the sky blue?"]
    if not given.skip_compile:
        with tempfile.TemporaryDirectory() as empty:
            seconds = process_seconds(NPU_RUN, one_token, NUMBA_CACHE_DIR=empty)
        print(f"one token, compiling the kernels: {seconds:.1f} s")
    report_warm_runs(one_token, given.beside, given.rounds)

    ids = " ".join(str(token * 7 % 30_000) for token in range(given.tokens))
    peak = peak_bytes(["-m", given.model, "--backend", "cpu", "--ids", ids, "-n", "32", "--no-eos"])
    rest = peak - pack - cache
    print(f"peak memory: {peak / 1e6:.0f} MB = pack {pack / 1e6:.0f} + cache {cache / 1e6:.0f} + {rest / 1e6:.0f}")


if __name__ == "__main__":
    main()
