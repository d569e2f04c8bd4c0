"""Prefill and decode beside llama.cpp and OpenVINO GenAI, with the machine's limits measured in the same run."""

import argparse
import contextlib
import re
from pathlib import Path

import psutil

from benchmarks import contestants
from benchmarks.contestants import LLAMA_CPP, OPENVINO, OURS
from benchmarks.limits import measure_limits
from benchmarks.peers import Peers
from benchmarks.race import Cell, excerpts, race
from npu_forward.machine import usable_cores
from npu_forward.runtime.importing.importer import open_pack

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
CELLS = [
    Cell("prefill 17", 17, repeats=4),
    Cell("prefill 512", 512),
    Cell("prefill 2048", 2048),
    Cell("decode", 17, new_tokens=49),
    Cell("decode 8 streams", 17, new_tokens=25, streams=8),
]
HEADER = f"| Model | Work | {OURS} | {LLAMA_CPP} | {OPENVINO} | Over the faster peer | Share of the limit |"


def limit_of(model: str, weights: str, cell: Cell, limits: dict[str, float]) -> float | None:
    """Tokens per second if only the launches counted, at the machine's bandwidth or int8 peak, whichever binds."""
    panels = {name: tensor for name, tensor in open_pack(model, weights).tensors.items() if name.endswith(".panels")}
    if any(len(tensor) > 1 for tensor in panels.values()):
        return None  # what routed experts read depends on the text
    size, head = sum(tensor.nbytes for tensor in panels.values()), panels["head.panels"].nbytes
    rows = cell.streams if cell.new_tokens > 1 else cell.prompt_tokens
    multiplied = (rows * (size - head) + cell.streams * head) * (2 if weights == "int4" else 1)
    return rows / max(size / limits["bytes_per_second"], 2 * multiplied / limits["operations_per_second"])


def draw_chart(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    colours = {OURS: "#d1495b", OPENVINO: "#00798c", LLAMA_CPP: "#8d96a3"}
    figure, panels = pyplot.subplots(
        1, len(results), figsize=(10, 3.6), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (model, cells) in zip(panels[0], results.items(), strict=True):
        for offset, (runtime, colour) in enumerate(colours.items()):
            rates = [cell.get(runtime, 0) for cell in cells.values()]
            shares = [rate / max(cell.values()) for rate, cell in zip(rates, cells.values(), strict=True)]
            places = [place + 0.28 * (offset - 1) for place in range(len(cells))]
            bars = axes.barh(places, shares, 0.26, color=colour, label=runtime)
            axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=2, fontsize=8)
        axes.set(title=model, xlim=(0, 1.2), xticks=[], ylim=(len(cells) - 0.5, -0.5), xlabel="tokens per second")
        axes.set_yticks(range(len(cells)), list(cells))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose to cut prompts from, of 3,000 tokens or more")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--cells", nargs="+", choices=[cell.name for cell in CELLS])
    parser.add_argument("--weights", choices=["int8", "int4"], default="int8")
    parser.add_argument("--peers", nargs="*", choices=["llama.cpp", "openvino"], default=["llama.cpp", "openvino"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--docs", type=Path, help="write the table into performance.md here, and the chart beside it")
    given = parser.parse_args()

    peers, results = Peers(), {}
    table, notes = [HEADER, "|---|---|--:|--:|--:|--:|--:|"], []
    print(*table, sep="\n")
    for model in given.models:
        name, cut = Path(model).name.removesuffix("-Instruct"), excerpts(model, given.text)
        field = [contestants.ours(model, given.threads, weights=given.weights)]
        if "llama.cpp" in given.peers:
            field += contestants.llama_cpp(peers, model, given.threads, "q8_0" if given.weights == "int8" else "q4_0")
        if "openvino" in given.peers:
            field += contestants.openvino(peers, model, given.threads, given.weights)
        with contextlib.ExitStack() as running:
            for contestant in field:
                running.enter_context(contestant)
            measured = []
            for cell in (cell for cell in CELLS if cell.name in (given.cells or [cell.name])):
                rates = results.setdefault(name, {})[cell.name] = race(field, cell, cut, given.rounds)
                measured.append(measure_limits(given.threads))  # beside each cell, since they drift
                limit = limit_of(model, given.weights, cell, measured[-1])
                peer = max((rate for runtime, rate in rates.items() if runtime != OURS), default=0)
                columns = [f"{rates[each]:,.1f}" if each in rates else "" for each in (OURS, LLAMA_CPP, OPENVINO)]
                columns.append(f"{rates[OURS] / peer:.2f}x" if peer else "")
                columns.append(f"{rates[OURS] / limit:.0%}" if limit else "")
                table.append(f"| {name} | {cell.name} | {' | '.join(columns)} |")
                print(table[-1], flush=True)
            memory = psutil.Process(field[0].process.pid).memory_info().rss / 1e6
        bandwidth, peak = ([each[key] for each in measured] for key in ("bytes_per_second", "operations_per_second"))
        notes.append(
            f"- {name}: the limits were {min(bandwidth) / 1e9:.0f} to {max(bandwidth) / 1e9:.0f} GB/s and"
            f" {min(peak) / 1e12:.2f} to {max(peak) / 1e12:.2f} TOPS. Our process ended at {memory:,.0f} MB."
        )
    print("", *notes, sep="\n")
    if given.docs:
        draw_chart(results, given.docs / "speed.svg")
        page, block = given.docs / "performance.md", "\n".join(["<!-- speed -->", *table, "", *notes, "<!-- end -->"])
        page.write_text(re.sub("<!-- speed -->.*?<!-- end -->", block, page.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
