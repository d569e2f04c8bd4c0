"""npu-run from the outside: the first run's compile, a warm run's first token, and peak memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from npu_forward import Engine
from npu_forward.kernels.attention.pages import BLOCK


def npu_run(*arguments: str, **variables: str) -> tuple[float, int]:
    """Seconds until the first byte of the answer, and the peak resident bytes."""
    command = [sys.executable, "-m", "npu_forward.tools.run", *arguments]
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | variables
    ) as run:
        if not run.stdout.read(1):
            sys.exit("npu-run failed")
        seconds = time.perf_counter() - started
        peak = 0
        while run.stdout.read1():  # the kernel's own high-water mark, which a finished process no longer shows
            with open(f"/proc/{run.pid}/status") as status:  # noqa: PTH123
                peak = next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), peak)
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="of the prompt whose memory is measured")
    parser.add_argument("--skip-compile", action="store_true")
    given = parser.parse_args()
    with Engine.load(given.model) as engine:
        forward = engine.batcher.forward
        pack, cache = (
            engine.pack.manifest.size,
            (given.tokens // BLOCK + 1) * forward.layers * forward.pool.memory[0].nbytes,
        )
    question = ("-m", given.model, "-n", "2", "Why is the sky blue?")
    if not given.skip_compile:
        with tempfile.TemporaryDirectory() as empty:
            print(f"first token, compiling the kernels: {npu_run(*question, NUMBA_CACHE_DIR=empty)[0]:.1f} s")
    print(f"first token, warm: {min(npu_run(*question)[0] for _ in range(5)):.2f} s")
    ids = " ".join(str(token * 7 % 30_000) for token in range(given.tokens))
    peak = npu_run("-m", given.model, "--backend", "cpu", "--ids", ids, "-n", "32", "--no-eos")[1]
    rest = peak - pack - cache
    print(f"peak memory: {peak / 1e6:.0f} MB = pack {pack / 1e6:.0f} + cache {cache / 1e6:.0f} + {rest / 1e6:.0f}")


if __name__ == "__main__":
    main()
