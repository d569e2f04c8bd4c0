"""What each cache format costs in accuracy and takes in memory, beside llama.cpp's q8_0 and q4_0 caches.

Both runtimes use 8-bit weights. The divergence from float32 is taken over the later half of the tokens.
"""

import argparse
import hashlib
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.peers import Peers
from npu_forward import Engine
from npu_forward.machine import usable_cores
from npu_forward.runtime.cache.pages import MAX_ROWS
from npu_forward.runtime.evaluation import divergence
from npu_forward.runtime.importing.importer import open_pack
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")]
DEFAULTS = [{"kv": "16bit"}, {"kv": "u8"}, {"kv": "i8"}, {"kv": "u4"}]
GROUPINGS = [
    {"kv": "u8", "kv_keys": "token"},
    {"kv": "u4", "kv_keys": "token"},
    {"kv": "u8", "kv_group": 0},
    {"kv": "i8", "kv_group": 0},
    {"kv": "u4", "kv_group": 0},
]


class Run(NamedTuple):
    cache: str
    logits: np.ndarray  # of the scored positions
    bytes_per_token: float | None = None  # that the cache holds at the end, its open blocks included


def ours(model: str, ids: list[int], scored: int, threads: int, options: dict[str, object]) -> Run:
    with Engine.load(model, backend="cpu", threads=threads, **options) as engine:
        forward = engine.batcher.forward
        cache = forward.new_cache()
        first_scored = len(ids) - scored
        parts = []
        for start in range(0, len(ids), MAX_ROWS):
            tokens = ids[start : start + MAX_ROWS]
            wanted = min(max(start + len(tokens) - first_scored, 0), len(tokens))
            parts.append(forward.run([Chunk(tokens, cache, wanted)]).copy())
        pools = [pool for pool in (forward.pool, forward.store.open_pool) if pool]
        held = sum((pool.used - pool.withheld) * pool.page_bytes for pool in pools)
        return Run(" ".join(map(str, options.values())), np.concatenate(parts), held / len(ids))


def mean_divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    return float(np.mean([divergence(*rows) for rows in zip(reference, logits, strict=True)]))


def print_rows(model: str, reference: np.ndarray, runs: Iterator[Run]) -> None:
    """One runtime's rows. Its first run has the 16-bit cache, which the others are compared with."""
    plain = None
    for run in runs:
        from_float32 = mean_divergence(reference, run.logits)
        if plain is None:
            plain, plain_from_float32 = run, from_float32
        added = from_float32 - plain_from_float32
        from_plain = mean_divergence(plain.logits, run.logits)
        size = run.bytes_per_token
        memory = f"{size:,.0f} ({size / plain.bytes_per_token:.3f})" if size else ""
        figures = f"{from_float32:.5f} | {added:.5f} | {from_plain:.5f}"
        print(f"| {Path(model).name} | {run.cache} | {figures} | {memory} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--groupings", action="store_true", help="also try the groupings that are not the default")
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    peers = Peers()
    scored = given.tokens // 2
    settings = DEFAULTS + GROUPINGS if given.groupings else DEFAULTS
    print("| Model | Cache | KL from float32 | Added | KL from 16 bits | Bytes per token |\n|---|---|--:|--:|--:|--:|")
    for model in given.models:
        tokenizer = Tokenizer(TextAssets.of(open_pack(model)))
        ids = np.array(tokenizer.encode(given.text.read_text("utf-8"))[: given.tokens])
        folder = peers.folder / f"{Path(model).name}.caches-{hashlib.sha256(ids.tobytes()).hexdigest()[:8]}"
        folder.mkdir(exist_ok=True)
        np.save(folder / "ids.npy", ids)
        worker = Path(__file__).with_name("cache_accuracy_peers.py")
        command = [peers.llama_cpp, worker, model, peers.gguf(model), folder, scored, given.threads]
        subprocess.run(list(map(str, command)), check=True)
        reference = np.load(folder / "float32.npy")

        theirs = (Run(f"llama.cpp {kind}", np.load(folder / f"{kind}.npy")) for kind in ("f16", "q8_0", "q4_0"))
        print_rows(model, reference, theirs)
        own = (ours(model, ids.tolist(), scored, given.threads, options) for options in settings)
        print_rows(model, reference, own)


if __name__ == "__main__":
    main()
