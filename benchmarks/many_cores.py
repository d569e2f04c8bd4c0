"""How busy the steps of a pass would keep more cores than this machine has, for published model geometries.

Two layers and the head of each geometry are built as usual, on made-up weights. Every task is run and timed alone on
one core, and the team's way of sharing out tasks is then played through with those times. A launch takes at least as
long as its weights take to read. What the simulation leaves out is the cost of moving cache lines between cores.
"""

import argparse
import ctypes
import heapq
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_forward.kernels.attention.pages import BLOCK
from npu_forward.kernels.launch.gemm import Launch
from npu_forward.kernels.program.buffers import ceil_div, zeros
from npu_forward.kernels.program.compiler import compiled
from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.program.team import SCRATCH_FLOATS
from npu_forward.packs.format.pack import Tensors
from npu_forward.runtime.cache.pages import MAX_ROWS, KvStore, PagePool
from npu_forward.runtime.models.decoder.attention import AttentionMixer
from npu_forward.runtime.models.decoder.cache_format import head_shape
from npu_forward.runtime.models.decoder.families import describe
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.runtime.models.decoder.program import DecoderProgram
from npu_forward.runtime.models.wiring import Wiring


class Geometry(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int = 0
    active_experts: int = 0


GEOMETRIES = {
    "Qwen2.5-0.5B": Geometry(24, 896, 4864, 14, 2, 64, 151_936),
    "Gemma-3-1B": Geometry(26, 1152, 6912, 4, 1, 256, 262_144),
    "Llama-3.2-1B": Geometry(16, 2048, 8192, 32, 8, 64, 128_256),
    "SmolLM2-1.7B": Geometry(24, 2048, 8192, 32, 32, 64, 49_152),
    "Granite-3.1-3B-A800M": Geometry(32, 1536, 512, 24, 8, 64, 49_155, experts=40, active_experts=8),
    "Qwen3-4B": Geometry(36, 2560, 9728, 32, 8, 128, 151_936),
    "Llama-3.1-8B": Geometry(32, 4096, 14336, 32, 8, 128, 128_256),
}
PASSES = ["1:128", "1:8192", "17:0", "64:4096", "256:0", "256:4096"]
MOSTLY_IDLE = 0.5  # a step that keeps less than this share of the cores busy
ROUNDS = 3
ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class MadeUpTensors(Tensors):
    """Has every tensor that is asked for. Floats are random, so that rows choose different experts."""

    def tensor(self, name: str, shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
        tensor = zeros(shape, dtype or np.float32)
        written = tensor[:MAX_ROWS] if name == "embedding" else tensor
        if tensor.dtype.kind == "f":
            written[:] = np.random.default_rng(0).uniform(0.5, 1, written.shape)
        else:
            written[:] = 1
        if name == "embedding" or name.endswith(".router"):
            written -= 0.75
        return tensor


class Model:
    """The first layer of two stands for all but the last, which only the wanted rows go through."""

    def __init__(self, geometry: Geometry, threads: int, context: int) -> None:
        config = {
            "model_type": "llama",
            "num_hidden_layers": 2,
            "hidden_size": geometry.width,
            "intermediate_size": geometry.inner,
            "num_attention_heads": geometry.heads,
            "num_key_value_heads": geometry.kv_heads,
            "head_dim": geometry.head_size,
            "vocab_size": geometry.vocabulary,
            "max_position_embeddings": context,
        }
        if geometry.experts:
            config["model_type"] = "granitemoe"
            config["num_local_experts"] = geometry.experts
            config["num_experts_per_tok"] = geometry.active_experts
        decoder = describe(config)
        pool = PagePool(head_shape(decoder), 2 * ceil_div(context, BLOCK), None)
        pool.memory[:] = 0
        self._store = KvStore(pool, decoder.windows)
        mixer = AttentionMixer(self._store, range(2), MAX_ROWS, context, threads=threads)
        self._program = DecoderProgram(MadeUpTensors("made-up"), decoder, {0: mixer, 1: mixer}, Wiring(MAX_ROWS))
        self.steps = self._program.program.steps
        first, last = [index for index, step in enumerate(self.steps) if name_of(step) == "attn_qkv"]
        self.repeats = [geometry.layers - 1 if first <= index < last else 1 for index in range(len(self.steps))]

    def time_pass(self, rows: int, depth: int) -> list[np.ndarray]:
        """The seconds of each task of each step."""
        cache = self._store.new_cache()
        cache.reserve(depth + rows)
        cache.advance(depth)
        rounds = []
        for _ in range(ROUNDS):
            self._program.begin_pass([Chunk(range(rows), cache)])
            rounds.append([time_tasks(step) for step in self.steps])
        cache.release()
        call_seconds = time_tasks(Step(_do_nothing, times=1000)).min()
        return [np.maximum(np.min(times, axis=0) - call_seconds, 0) for times in zip(*rounds, strict=True)]


@compiled
def _do_nothing(_task: int, _scratch: Any) -> None:
    pass


_SCRATCH = zeros(SCRATCH_FLOATS, np.float32)


def time_tasks(step: Step) -> np.ndarray:
    run, scratch, words = ENTRY_POINT(step.entry.address), _SCRATCH.ctypes.data, step.words.ctypes.data
    seconds = []
    for task in range(step.tasks):
        started = time.thread_time()
        run(task, scratch, words)
        seconds.append(time.thread_time() - started)
    return np.array(seconds)


def name_of(step: Step) -> str:
    return step.weights.role if isinstance(step, Launch) else step.name


def simulate(task_seconds: Sequence[float], speeds: Sequence[float]) -> float:
    """When a step ends, if each thread works through its own share and then takes from the following ones."""
    threads, tasks = len(speeds), len(task_seconds)
    shares = [iter(range(tasks * share // threads, tasks * (share + 1) // threads)) for share in range(threads)]
    free_at = [(0.0, thread) for thread in range(threads)]
    now = 0.0
    while free_at:
        now, thread = heapq.heappop(free_at)
        for turn in range(threads):
            task = next(shares[(thread + turn) % threads], None)
            if task is not None:
                heapq.heappush(free_at, (now + task_seconds[task] / speeds[thread], thread))
                break
    return now


def describe_pass(model: Model, rows: int, depth: int, speeds: Sequence[float], bandwidth: float) -> str:
    """The cells of a table row. Waiting for memory counts as busy, since more cores would not shorten it."""
    taken: Counter[str] = Counter()
    busy: Counter[str] = Counter()
    for step, repeats, seconds in zip(model.steps, model.repeats, model.time_pass(rows, depth), strict=True):
        reading = 0.0
        if isinstance(step, Launch):  # both layers of a model with experts read about as many of them
            reading = step.weights.panels[0].nbytes * int(step.groups.count[0]) / bandwidth
        taken[name_of(step)] += repeats * max(simulate(seconds, speeds), reading)
        busy[name_of(step)] += repeats * max(seconds.sum() / sum(speeds), reading)
    idle = Counter({name: seconds for name, seconds in taken.items() if busy[name] < MOSTLY_IDLE * seconds})
    largest = ", ".join(f"`{name}` {seconds / taken.total():.1%}" for name, seconds in idle.most_common(3))
    return f"{busy.total() / taken.total():.0%} | {idle.total() / taken.total():.1%} | {largest}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=GEOMETRIES, default=list(GEOMETRIES))
    parser.add_argument("--passes", nargs="*", default=PASSES, help="ROWS:DEPTH")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--slow", type=int, default=8, help="how many of the threads are on slower cores")
    parser.add_argument("--slow-speed", type=float, default=0.65)
    parser.add_argument("--bandwidth", type=float, default=120, help="of the memory, in GB/s")
    given = parser.parse_args()
    speeds = [1.0] * (given.threads - given.slow) + [given.slow_speed] * given.slow
    passes = [tuple(map(int, description.split(":"))) for description in given.passes]
    context = max(rows + depth for rows, depth in passes)
    print("| Geometry | Rows | Depth | Cores busy | Time in mostly idle steps | The largest of those |")
    print("|---|--:|--:|--:|--:|---|")
    for name in given.models:
        model = Model(GEOMETRIES[name], given.threads, context)
        for rows, depth in passes:
            cells = describe_pass(model, rows, depth, speeds, given.bandwidth * 1e9)
            print(f"| {name} | {rows} | {depth} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
