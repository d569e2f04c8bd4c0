"""The other side of cache_accuracy.py: logits from transformers in float32, and from llama.cpp with each cache.

Runs in the peers' environment. Whatever FOLDER already holds is not computed again.
"""

import argparse
from pathlib import Path

import llama_cpp
import numpy as np


def float32_logits(model, ids, scored):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return network(torch.from_numpy(ids)[None], logits_to_keep=scored, use_cache=False).logits[0].numpy()


def llama_cpp_logits(path, ids, scored, cache, threads):
    kind = getattr(llama_cpp, f"GGML_TYPE_{cache.upper()}")
    sizes = {"n_ctx": len(ids), "n_threads": threads, "n_threads_batch": threads}
    model = llama_cpp.Llama(path, **sizes, type_k=kind, type_v=kind, flash_attn=True, logits_all=True, verbose=False)
    model.eval(ids.tolist())
    return model.scores[len(ids) - scored : len(ids)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf")
    parser.add_argument("folder", type=Path, help="holds ids.npy, and receives the logits")
    parser.add_argument("scored", type=int, help="how many of the last positions to keep")
    parser.add_argument("threads", type=int)
    given = parser.parse_args()
    ids = np.load(given.folder / "ids.npy")
    path = given.folder / "float32.npy"
    if not path.exists():
        np.save(path, float32_logits(given.model, ids, given.scored))
    for cache in ("f16", "q4_0", "q8_0"):
        path = given.folder / f"{cache}.npy"
        if not path.exists():
            np.save(path, llama_cpp_logits(given.gguf, ids, given.scored, cache, given.threads))


if __name__ == "__main__":
    main()
