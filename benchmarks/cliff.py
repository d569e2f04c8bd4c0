"""Shows on the emulate backend that a 17-row chunk no longer pays for 128 rows.

    python -m benchmarks.cliff [-m MODEL] [--threads N] [--rounds N]

The three arms take turns in one process, and each figure is the best of the rounds. The worst of 112 lengths
is mostly noise, so a length that is over the target gets up to four times the rounds, for all arms alike.
"""

import argparse
import math
import os
import sys
import time

from npu_forward import Engine
from npu_forward.runtime.models.decoder.mixer import Chunk

ARMS = {"measured": "", "wide": "0", "split": "1"}  # NPU_PREFILL_SPLIT
SHOWN = (16, 17, 32, 33, 64, 80, 96, 97, 112, 128)
MOST_FOR_17_ROWS, MOST_OVER_BETTER_ARM = 2.2, 1.15


def pass_ms(forward, rows):
    cache = forward.new_cache()
    started = time.perf_counter()
    forward.run([Chunk(range(rows), cache, 1)])
    ms = (time.perf_counter() - started) * 1e3
    cache.release()
    return ms


def over_better_arm(ms):
    return ms["measured"] / min(ms["wide"], ms["split"])


def first_prompt_to_split(forward):
    """In a pass that splits nothing, the only narrow launches are the last layer's three and the head's."""
    counts = forward.lease.launcher.counts
    for prompt in range(1, 10):
        before = counts["emulate/16"]
        pass_ms(forward, 17)
        if counts["emulate/16"] - before > 4 + forward.layers:
            return prompt
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first", type=int, default=17, help="the shortest length to sweep")
    parser.add_argument("--last", type=int, default=128, help="the longest")
    options = parser.parse_args()
    engines = {}
    for arm, value in ARMS.items():
        os.environ["NPU_PREFILL_SPLIT"] = value
        engines[arm] = Engine.load(options.model, backend="emulate", threads=options.threads)
    passes = {arm: engine.batcher.forward for arm, engine in engines.items()}
    splits_by = first_prompt_to_split(passes["measured"])
    for forward in passes.values():
        pass_ms(forward, 128)

    times = {}
    print("| Rows | Measured, ms | NPU_PREFILL_SPLIT=0 | NPU_PREFILL_SPLIT=1 |\n|---|---|---|---|")
    for rows in sorted({16, 17, *range(options.first, options.last + 1)}):
        times[rows] = best = dict.fromkeys(ARMS, math.inf)
        for done in range(4 * options.rounds):
            if done >= options.rounds and over_better_arm(best) <= MOST_OVER_BETTER_ARM:
                break
            for arm, forward in passes.items():
                best[arm] = min(best[arm], pass_ms(forward, rows))
        if rows in SHOWN:
            print(f"| {rows} | {' | '.join(f'{ms:.1f}' for ms in times[rows].values())} |", flush=True)
    step = {arm: times[17][arm] / times[16][arm] for arm in ARMS}
    worst, at = max((over_better_arm(ms), rows) for rows, ms in times.items() if rows > 16)
    targets = {
        f"a fresh engine splits by prompt {splits_by} (target: 2)": splits_by is not None and splits_by <= 2,
        f"17 rows cost {step['measured']:.2f} times 16 (target: {MOST_FOR_17_ROWS}), and {step['wide']:.2f} times"
        " with the wide launch": step["measured"] <= MOST_FOR_17_ROWS,
        f"the worst length, {at}, takes {worst:.2f} times the better forced arm (target: {MOST_OVER_BETTER_ARM})": worst
        <= MOST_OVER_BETTER_ARM,
    }
    for text, met in targets.items():
        print("met:" if met else "MISSED:", text)
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
