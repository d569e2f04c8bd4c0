"""Prefill and decode beside llama.cpp and OpenVINO GenAI, with the machine's limits measured in the same run."""

import argparse
import contextlib
import re
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import contestants
from benchmarks.accuracy import Accuracy, Judge
from benchmarks.contestants import LLAMA_CPP, MODELS, OPENVINO, OURS, Contestant
from benchmarks.limits import measure_limits
from benchmarks.peers import Peers
from benchmarks.race import Cell, excerpts, median_ratio, race
from npu_forward.machine import usable_cores
from npu_forward.runtime.importing.importer import open_pack

CELLS = [
    Cell("prefill 17", 17, repeats=4),
    Cell("prefill 512", 512),
    Cell("prefill 2048", 2048),
    Cell("decode", 17, new_tokens=17, repeats=3),
    Cell("decode 8 streams", 17, new_tokens=13, streams=8, repeats=2),
]
RUNTIMES = {"llama.cpp": LLAMA_CPP, "openvino": OPENVINO}


class Entry(NamedTuple):
    """A runtime with one type of weights. It races with each of its settings, and the best one counts."""

    runtime: str
    weights: str

    def __str__(self) -> str:
        return f"{self.runtime} {self.weights}"

    def contestants(self, peers: Peers, model: str, threads: int) -> list[Contestant]:
        if self.runtime == OURS:
            return [contestants.ours(model, threads, weights=self.weights)]
        if self.runtime == LLAMA_CPP:
            return contestants.llama_cpp(peers, model, threads, self.weights.lower())
        return contestants.openvino(peers, model, threads, self.weights)

    def accuracy(self, judge: Judge) -> Accuracy:
        measure = {OURS: judge.ours, LLAMA_CPP: judge.llama_cpp, OPENVINO: judge.openvino}[self.runtime]
        return measure(self.weights)


PEERS = {  # those that are about as accurate as each of our types, or as small
    "int8": [Entry(LLAMA_CPP, "Q8_0"), Entry(OPENVINO, "int8")],
    "int6": [Entry(LLAMA_CPP, "Q6_K"), Entry(LLAMA_CPP, "Q8_0"), Entry(OPENVINO, "int8")],
    "int5": [Entry(LLAMA_CPP, "Q4_K_M"), Entry(OPENVINO, "int4")],
    "int4": [Entry(LLAMA_CPP, "Q4_0"), Entry(OPENVINO, "int4")],
}
Rates = dict[Entry, list[float]]  # tokens per second in each round


def limit_of(model: str, weights: str, cell: Cell, limits: dict[str, float]) -> float | None:
    """Tokens per second if only the launches counted, at the machine's bandwidth or int8 peak, whichever binds."""
    tensors = open_pack(model, weights).tensors
    names = [name.removesuffix(".panels") for name in tensors if name.endswith(".panels")]
    if any(len(tensors[f"{name}.panels"]) > 1 for name in names):
        return None  # what routed experts read depends on the text
    rows = cell.streams if cell.new_tokens > 1 else cell.prompt_tokens
    size = operations = 0
    for name in names:
        size += tensors[f"{name}.panels"].nbytes
        weight_count = tensors[f"{name}.signs"].size * tensors[f"{name}.scales"].size
        operations += 2 * weight_count * (cell.streams if name == "head" else rows)
    return rows / max(size / limits["bytes_per_second"], operations / limits["operations_per_second"])


def race_entries(field: dict[Entry, list[Contestant]], cell: Cell, cut, rounds: int) -> Rates:
    everyone = [contestant for settings in field.values() for contestant in settings]
    results = iter(race(everyone, cell, cut, rounds))
    return {entry: max([next(results) for _ in settings], key=median) for entry, settings in field.items()}


def over_the_fastest_peer(rates: Rates, ours: Entry) -> str:
    peers = [rates[entry] for entry in PEERS[ours.weights] if entry in rates]
    if not peers:
        return ""
    middle, least, most = median_ratio(rates[ours], max(peers, key=median))
    return f"{middle:.2f}x ({least:.2f} to {most:.2f})"


def table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(labels: list[str], figures: list[str]) -> list[str]:
    return [table_row(labels + figures), "|" + "---|" * len(labels) + "--:|" * len(figures)]


def draw_chart(results: dict[str, dict[str, Rates]], entries: list[Entry], path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    colours = {OURS: "#d1495b", OPENVINO: "#00798c", LLAMA_CPP: "#8d96a3"}
    size, thickness = (10, 1 + 0.8 * len(entries)), 0.84 / len(entries)
    figure, [panels] = pyplot.subplots(1, len(results), figsize=size, sharey=True, squeeze=False, layout="constrained")
    for axes, (model, cells) in zip(panels, results.items(), strict=True):
        fastest = [max(map(median, rates.values())) for rates in cells.values()]
        for index, entry in enumerate(entries):
            medians = [median(rates[entry]) for rates in cells.values()]
            shares = [rate / best for rate, best in zip(medians, fastest, strict=True)]
            places = [place + thickness * (index - (len(entries) - 1) / 2) for place in range(len(cells))]
            earlier_types = sum(each.runtime == entry.runtime for each in entries[:index])
            style = {"color": colours[entry.runtime], "alpha": 0.55**earlier_types, "label": str(entry)}
            bars = axes.barh(places, shares, 0.92 * thickness, **style)
            axes.bar_label(bars, [f"{rate:,.0f}" for rate in medians], padding=2, fontsize=8)
        axes.set(title=model, xlim=(0, 1.2), xticks=[], ylim=(len(cells) - 0.5, -0.5), xlabel="tokens per second")
        axes.set_yticks(range(len(cells)), list(cells))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(entries), frameon=False)
    figure.savefig(path, metadata={"Date": None})


class Report:
    """The tables, row by row. `ours` and `peers` are their columns."""

    def __init__(self, ours: list[Entry], peers: list[Entry]) -> None:
        self.ours, self.entries = ours, ours + peers
        self.results: dict[str, dict[str, Rates]] = {}
        ratios = [f"{entry.weights} over the fastest peer" for entry in ours]
        names = [str(entry) for entry in self.entries]
        self.speeds = table_head(["Model", "Work"], [*names, *ratios, f"{ours[0].weights}, share of the limit"])
        self.accuracies = table_head(["Mean KL, and MB per token"], names)
        self.limits: list[dict[str, float]] = []

    def add_speed(self, model: str, cell: Cell, rates: Rates, limits: dict[str, float]) -> None:
        self.results.setdefault(_short_name(model), {})[cell.name] = rates
        self.limits.append(limits)
        limit = limit_of(model, self.ours[0].weights, cell, limits)
        medians = [f"{median(rates[entry]):,.0f}" for entry in self.entries]
        ratios = [over_the_fastest_peer(rates, entry) for entry in self.ours]
        share = f"{median(rates[self.ours[0]]) / limit:.0%}" if limit else ""
        self.speeds.append(table_row([_short_name(model), cell.name, *medians, *ratios, share]))

    def add_accuracy(self, model: str, judge: Judge) -> None:
        cells = [", ".join(entry.accuracy(judge).cells()) for entry in self.entries]
        self.accuracies.append(table_row([_short_name(model), *cells]))

    def text(self) -> str:
        bandwidths = [each["bytes_per_second"] / 1e9 for each in self.limits]
        peaks = [each["operations_per_second"] / 1e12 for each in self.limits]
        note = (
            f"The limits were {min(bandwidths):.0f} to {max(bandwidths):.0f} GB/s"
            f" and {min(peaks):.2f} to {max(peaks):.2f} TOPS."
        )
        return "\n".join([*self.speeds, "", note, "", *self.accuracies])

    def write_docs(self, folder: Path) -> None:
        draw_chart(self.results, self.entries, folder / "speed.svg")
        page, block = folder / "performance.md", f"<!-- speed -->\n{self.text()}\n<!-- end -->"
        page.write_text(re.sub("<!-- speed -->.*?<!-- end -->", block, page.read_text(), flags=re.DOTALL))


def _short_name(model: str) -> str:
    return Path(model).name.removesuffix("-Instruct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose to cut prompts from, of 3,000 tokens or more")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--cells", nargs="+", choices=[cell.name for cell in CELLS])
    parser.add_argument("--weights", nargs="+", choices=PEERS, default=["int6", "int8"])
    parser.add_argument("--peers", nargs="*", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--docs", type=Path, help="write the tables into performance.md here, and the chart beside it")
    given = parser.parse_args()

    peers, runtimes = Peers(), [RUNTIMES[name] for name in given.peers]
    rivals = [entry for weights in given.weights for entry in PEERS[weights] if entry.runtime in runtimes]
    report = Report([Entry(OURS, weights) for weights in given.weights], list(dict.fromkeys(rivals)))
    cells = [cell for cell in CELLS if given.cells is None or cell.name in given.cells]
    for model in given.models:
        field = {entry: entry.contestants(peers, model, given.threads) for entry in report.entries}
        cut = excerpts(model, given.text)
        with contextlib.ExitStack() as running:
            for settings in field.values():
                for contestant in settings:
                    running.enter_context(contestant)
            for cell in cells:
                rates = race_entries(field, cell, cut, given.rounds)
                report.add_speed(model, cell, rates, measure_limits(given.threads))  # the limits drift
                print(report.speeds[-1], flush=True)
        report.add_accuracy(model, Judge(peers, model, [given.text], windows=2))
    print("", report.text(), sep="\n")
    if given.docs:
        report.write_docs(given.docs)


if __name__ == "__main__":
    main()
