"""Mean KL divergence from float32, and weight bytes read per token, beside llama.cpp on the same token ids."""

import argparse
import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.peers import Peers
from benchmarks.speed import MODELS
from npu_forward import Engine
from npu_forward.packs.readers.sources import source_of
from npu_forward.runtime.evaluation import divergence
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512
PEER_TYPES = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}  # the first is the one to halve


def token_windows(engine, texts, count):
    """From the middles of `count` equal parts of each text."""
    windows = []
    for path in texts:
        ids = Tokenizer(TextAssets.of(engine.pack)).encode(path.read_text("utf-8"))
        if len(ids) < count * WINDOW:
            raise SystemExit(f"{path} has {len(ids)} tokens, and {count * WINDOW} are needed")
        starts = (len(ids) * (2 * part + 1) // (2 * count) - WINDOW // 2 for part in range(count))
        windows += [ids[start : start + WINDOW] for start in starts]
    return np.array(windows)


def peer_results(peers, model, ids):
    """The folder with transformers' and llama.cpp's logits for these ids, which are kept for the next run."""
    folder = peers.folder / f"{Path(model).name}.{hashlib.sha256(ids.tobytes()).hexdigest()[:8]}.logits"
    folder.mkdir(exist_ok=True)
    np.save(folder / "ids.npy", ids)
    files = [f"{kind}={peers.gguf(model, kind.lower())}" for kinds in PEER_TYPES.values() for kind in kinds]
    worker = Path(__file__).with_name("accuracy_peers.py")
    subprocess.run([peers.llama_cpp, worker, source_of(model).fetch()[0], folder, *files], check=True)
    return folder


def mean_kl(reference, logits):
    pairs = zip(reference, logits, strict=True)
    return np.mean([divergence(*rows) for windows in pairs for rows in zip(*windows, strict=True)])


def bytes_per_token(engine):
    """Every tensor but the embedding, and of the experts' only the chosen share."""
    decoder = engine.batcher.forward.decoder
    active = decoder.num_experts_per_tok / max(decoder.num_experts, 1)
    tensors = {name: tensor for name, tensor in engine.pack.tensors.items() if name != "embedding"}
    return sum(
        tensor.nbytes * (active if ".experts_" in name and tensor.ndim > 1 else 1) for name, tensor in tensors.items()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="prose and code that calibration has not seen")
    parser.add_argument("--models", nargs="+", default=[*MODELS, GRANITE])
    parser.add_argument("--weights", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--windows", type=int, default=2, help=f"of {WINDOW} tokens, from each text")
    given = parser.parse_args()

    print("| Model | Weights | Mean KL | MB per token | llama.cpp | Mean KL | MB per token | Ours over theirs |")
    print("|---|---|--:|--:|---|--:|--:|--:|")
    for model in given.models:
        for weights in given.weights:
            with Engine.load(model, backend="cpu", weights=weights) as engine:
                ids = token_windows(engine, given.texts, given.windows)
                folder = peer_results(Peers(), model, ids)
                reference = np.load(folder / "float32.npy", mmap_mode="r")
                ours, size = mean_kl(reference, map(engine.logits, ids)), bytes_per_token(engine)
            for kind in PEER_TYPES[weights]:
                theirs = mean_kl(reference, np.load(folder / f"{kind}.npy", mmap_mode="r"))
                their_size = json.loads((folder / f"{kind}.json").read_text())["bytes_per_token"]
                cells = [Path(model).name, weights, f"{ours:.3g}", f"{size / 1e6:,.0f}"]
                cells += [kind, f"{theirs:.3g}", f"{their_size / 1e6:,.0f}", f"{ours / theirs:.2f}"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
