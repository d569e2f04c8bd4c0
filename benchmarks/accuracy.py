"""Mean KL divergence from float32, and weight bytes read per token, beside the peers on the same token ids."""

import argparse
import hashlib
import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.contestants import MODELS, OPENVINO_SETTINGS
from benchmarks.peers import Peers
from npu_forward import Engine
from npu_forward.packs.readers.sources import source_of
from npu_forward.runtime.evaluation import divergence
from npu_forward.runtime.importing.importer import open_pack
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512
PEER_TYPES = {"int8": "Q8_0", "int6": "Q6_K", "int5": "Q4_K_M", "int4": "Q4_0"}


class Accuracy(NamedTuple):
    mean_kl: float
    bytes_per_token: float

    def cells(self):
        return [f"{self.mean_kl:.3g}", f"{self.bytes_per_token / 1e6:,.0f}"]


def token_windows(model, texts, count):
    """From the middles of `count` equal parts of each text."""
    windows = []
    for path in texts:
        ids = Tokenizer(TextAssets.of(open_pack(model))).encode(path.read_text("utf-8"))
        if len(ids) < count * WINDOW:
            raise SystemExit(f"{path} has {len(ids)} tokens, and {count * WINDOW} are needed")
        starts = (len(ids) * (2 * part + 1) // (2 * count) - WINDOW // 2 for part in range(count))
        windows += [ids[start : start + WINDOW] for start in starts]
    return np.array(windows)


def bytes_per_token(engine):
    """Every tensor but the embedding, and of the experts' only the chosen share."""
    decoder = engine.batcher.forward.decoder
    chosen_share = decoder.num_experts_per_tok / max(decoder.num_experts, 1)
    total = 0
    for name, tensor in engine.pack.tensors.items():
        if ".experts_" in name and tensor.ndim > 1:
            total += tensor.nbytes * chosen_share
        elif not name.startswith("embedding"):
            total += tensor.nbytes
    return total


class Judge:
    """Compares runtimes with transformers in float32. The peers' logits are kept for the next run."""

    def __init__(self, peers, model, texts, windows):
        self._peers, self._model = peers, model
        self._ids = token_windows(model, texts, windows)
        digest = hashlib.sha256(self._ids.tobytes()).hexdigest()[:8]
        self._folder = peers.folder / f"{Path(model).name}.{digest}.logits"
        self._folder.mkdir(exist_ok=True)
        np.save(self._folder / "ids.npy", self._ids)
        self._reference, _ = self._peer_result(peers.llama_cpp, "transformers", source_of(model).fetch()[0], "float32")

    def ours(self, weights):
        with Engine.load(self._model, backend="cpu", weights=weights) as engine:
            return Accuracy(self._mean_kl(map(engine.logits, self._ids)), bytes_per_token(engine))

    def llama_cpp(self, kind):
        path = self._peers.gguf(self._model, kind.lower())
        logits, size = self._peer_result(self._peers.llama_cpp, "llama.cpp", path, kind)
        return Accuracy(self._mean_kl(logits), size)

    def openvino(self, weights):
        """With the more accurate of its settings."""
        path, results = self._peers.openvino_model(self._model, weights), []
        for index, properties in enumerate(OPENVINO_SETTINGS.values()):
            name = f"openvino-{weights}-{index}"
            logits, size = self._peer_result(self._peers.openvino, "openvino", path, name, json.dumps(properties))
            results.append(Accuracy(self._mean_kl(logits), size))
        return min(results)

    def _peer_result(self, python, runtime, path, name, *properties):
        """The logits, and the bytes that a token reads."""
        stem = self._folder / name
        if not stem.with_suffix(".json").exists():
            worker = Path(__file__).with_name("accuracy_peers.py")
            subprocess.run([python, worker, runtime, path, stem, *properties], check=True)
        size = json.loads(stem.with_suffix(".json").read_text())["bytes_per_token"]
        return np.load(stem.with_suffix(".npy"), mmap_mode="r"), size

    def _mean_kl(self, logits):
        divergences = []
        for reference_window, window in zip(self._reference, logits, strict=True):
            divergences += map(divergence, reference_window, window)
        return float(np.mean(divergences))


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
        judge = Judge(Peers(), model, given.texts, given.windows)
        for weights in given.weights:
            kind = PEER_TYPES[weights]
            ours, theirs = judge.ours(weights), judge.llama_cpp(kind)
            cells = [Path(model).name, weights, *ours.cells(), kind, *theirs.cells()]
            print(f"| {' | '.join(cells)} | {ours.mean_kl / theirs.mean_kl:.2f} |", flush=True)


if __name__ == "__main__":
    main()
