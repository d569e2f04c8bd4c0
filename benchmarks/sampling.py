"""What choosing one token costs on a large vocabulary, for peaked and for flat logits."""

import timeit
from functools import partial

import numpy as np

from npu_forward.runtime.options import GenerationOptions
from npu_forward.runtime.sampling import Sampler, logprobs_of

VOCABULARY = 151_936
ROW = np.empty(VOCABULARY, np.float32)
OPTIONS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-k 40": {"temperature": 0.8, "top_k": 40},
    "top-p 0.95": {"temperature": 0.8, "top_p": 0.95},
    "min-p 0.05": {"temperature": 0.8, "min_p": 0.05},
    "penalties over 4,000 tokens": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
}


def choose(sampler: Sampler, logits: np.ndarray) -> None:
    ROW[:] = logits  # as a pass overwrites its own buffer
    sampler.adjust(ROW)
    sampler.choose(ROW, 0)


def main() -> None:
    random = np.random.default_rng(0)
    flat = random.standard_normal(VOCABULARY, np.float32) * 2
    peaked = flat.copy()
    peaked[random.integers(VOCABULARY, size=30)] = np.linspace(12, 20, 30)
    work = {"20 logprobs": lambda logits: logprobs_of(logits, 0, 20)}
    for name, options in OPTIONS.items():
        sampler = Sampler(GenerationOptions(**options), random.integers(VOCABULARY, size=3000).tolist())
        for token in random.integers(VOCABULARY, size=1000).tolist():
            sampler.accept(token)
        work[name] = partial(choose, sampler)
    print("| Sampling | Peaked, µs | Flat, µs |\n|---|--:|--:|")
    for name, function in work.items():
        times = [min(timeit.repeat(partial(function, logits), number=1, repeat=50)) for logits in (peaked, flat)]
        print(f"| {name} | {times[0] * 1e6:.0f} | {times[1] * 1e6:.0f} |")


if __name__ == "__main__":
    main()
