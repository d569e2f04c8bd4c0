"""Gives contestants the same work in turn, and keeps each runtime's best rate."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contestants import OURS, Contestant
from npu_forward.runtime.importing.importer import open_pack
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer

_HOPELESS = 0.6  # a peer this far behind the best peer sits out the remaining rounds of a long cell
_LONG_SECONDS = 3


@dataclass(frozen=True)
class Cell:
    name: str
    prompt_tokens: int
    new_tokens: int = 1  # 1 measures prefill, more measures decode
    streams: int = 1
    repeats: int = 1  # in each round


def excerpts(model: str, text: Path) -> Callable[[int], list[int]]:
    """A function that cuts a prompt of any length from the text, starting somewhere new each time."""
    ids = Tokenizer(TextAssets.of(open_pack(model))).encode(text.read_text("utf-8"))
    starts: Iterator[int] = itertools.count(0, 101)

    def cut(length: int) -> list[int]:
        if length >= len(ids):
            sys.exit(f"{text} has {len(ids)} tokens; the benchmark needs more than {length}")
        start = next(starts) % (len(ids) - length)
        return ids[start : start + length]

    return cut


def race(
    contestants: Sequence[Contestant], cell: Cell, cut: Callable[[int], list[int]], rounds: int
) -> dict[str, float]:
    """Tokens per second for each runtime: the best of its settings and of the rounds."""
    rates, seconds = [0.0] * len(contestants), [0.0] * len(contestants)
    for _ in range(rounds):
        best_peer = max(
            (rate for rate, each in zip(rates, contestants, strict=True) if each.runtime != OURS), default=0
        )
        prompts = [[cut(cell.prompt_tokens) for _ in range(cell.streams)] for _ in range(cell.repeats)]
        for index, contestant in enumerate(contestants):
            if seconds[index] > _LONG_SECONDS and rates[index] < _HOPELESS * best_peer:
                continue
            for batch in prompts:
                timing = contestant.generate(batch, cell.new_tokens)
                rate = timing.decode_rate if cell.new_tokens > 1 else cell.prompt_tokens / timing.first
                rates[index], seconds[index] = max(rates[index], rate), timing.total
    best: dict[str, float] = {}
    for contestant, rate in zip(contestants, rates, strict=True):
        best[contestant.runtime] = max(best.get(contestant.runtime, 0), rate)
    return best
