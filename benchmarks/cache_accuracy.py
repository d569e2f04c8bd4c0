"""What each cache format costs in accuracy and takes in memory, beside llama.cpp's q8_0 and q4_0 caches.

Both runtimes use 8-bit weights. The divergence from float32 is taken over the later half of the tokens.
"""

import argparse
import hashlib
import subprocess
from pathlib import Path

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
DEFAULTS = [{"kv": kv} for kv in ("16bit", "u8", "i8", "u4")]
GROUPINGS = [
    *({"kv": kv, "kv_keys": "token"} for kv in ("u8", "u4")),
    *({"kv": kv, "kv_group": 0} for kv in ("u8", "i8", "u4")),
]


def ours(model: str, ids: list[int], scored: int, **options: object) -> tuple[np.ndarray, float]:
    """The last positions' logits, and the bytes per token that the cache then holds, its open blocks included."""
    with Engine.load(model, backend="cpu", **options) as engine:
        forward, parts = engine.batcher.forward, []
        cache = forward.new_cache()
        for start in range(0, len(ids), MAX_ROWS):
            tokens = ids[start : start + MAX_ROWS]
            wanted = min(max(start + len(tokens) - (len(ids) - scored), 0), len(tokens))
            parts.append(forward.run([Chunk(tokens, cache, wanted)]).copy())
        pools = filter(None, (forward.pool, forward.open_pool))
        held = sum((pool.pages - pool.free - pool.withheld) * pool.page_bytes for pool in pools)
        return np.concatenate(parts), held / len(ids)


def mean_divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    return float(np.mean([divergence(*rows) for rows in zip(reference, logits, strict=True)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--groupings", action="store_true", help="also try the groupings that are not the default")
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    peers, scored = Peers(), given.tokens // 2
    print("| Model | Cache | KL from float32 | Added | KL from 16 bits | Bytes per token |\n|---|---|--:|--:|--:|--:|")
    for model in given.models:
        ids = np.array(Tokenizer(TextAssets.of(open_pack(model))).encode(given.text.read_text("utf-8"))[: given.tokens])
        folder = peers.folder / f"{Path(model).name}.caches-{hashlib.sha256(ids.tobytes()).hexdigest()[:8]}"
        folder.mkdir(exist_ok=True)
        np.save(folder / "ids.npy", ids)
        worker = Path(__file__).with_name("cache_accuracy_peers.py")
        command = [peers.llama_cpp, worker, model, peers.gguf(model), folder, scored, given.threads]
        subprocess.run(list(map(str, command)), check=True)
        reference = np.load(folder / "float32.npy")

        theirs = ((f"llama.cpp {kind}", np.load(folder / f"{kind}.npy"), 0) for kind in ("f16", "q8_0", "q4_0"))
        own = (
            (" ".join(map(str, options.values())), *ours(model, ids.tolist(), scored, threads=given.threads, **options))
            for options in DEFAULTS + GROUPINGS * given.groupings
        )
        for runs in (theirs, own):
            plain = None
            for name, logits, size in runs:
                total = mean_divergence(reference, logits)
                plain = plain or (logits, total, size)
                figures = f"{total:.5f} | {total - plain[1]:.5f} | {mean_divergence(plain[0], logits):.5f}"
                memory = f"{size:,.0f} ({size / plain[2]:.3f})" if size else ""
                print(f"| {Path(model).name} | {name} | {figures} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
