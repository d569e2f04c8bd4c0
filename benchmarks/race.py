"""Gives contestants the same work in turn, in rounds so short that the machine changes little within one."""

import itertools
import statistics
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
    repeats: int = 1  # short work gets this many times the rounds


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


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """The median, the least and the most of the ratios within a round, where both met the machine in one state."""
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=False)]  # a hopeless peer has fewer rounds
    return statistics.median(ratios), min(ratios), max(ratios)


def race(field: Sequence[Contestant], cell: Cell, cut: Callable[[int], list[int]], rounds: int) -> list[list[float]]:
    """Each contestant's tokens per second in each round. In a round, all get the same new prompts in turn."""
    rates: list[list[float]] = [[] for _ in field]
    running = list(range(len(field)))
    for _ in range(rounds * cell.repeats):
        prompts = [cut(cell.prompt_tokens) for _ in range(cell.streams)]
        seconds = {}
        for index in running:
            timing = field[index].generate(prompts, cell.new_tokens)
            rates[index].append(timing.decode_rate if cell.new_tokens > 1 else cell.prompt_tokens / timing.first)
            seconds[index] = timing.total
        peers = [index for index in running if field[index].runtime != OURS]
        best_peer = max((max(rates[index]) for index in peers), default=0)
        for index in peers:
            if seconds[index] > _LONG_SECONDS and max(rates[index]) < _HOPELESS * best_peer:
                running.remove(index)
        running.reverse()  # so that nobody always goes first
    return rates
