"""The other side of accuracy.py: transformers' float32 logits and llama.cpp's, for the same token ids.

Runs in the peers' environment. Whatever FOLDER already holds is not computed again.
"""

import argparse
import json
from pathlib import Path

import gguf
import llama_cpp
import numpy as np


def float32_logits(model, ids):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return np.stack([network(torch.from_numpy(row)[None]).logits[0].numpy() for row in ids])


def llama_cpp_logits(path, ids):
    length = ids.shape[1]
    model = llama_cpp.Llama(str(path), n_ctx=length, n_batch=length, logits_all=True, verbose=False)
    logits = []
    for row in ids:
        model.reset()
        model.eval(row.tolist())
        logits.append(model.scores[:length].copy())
    return np.stack(logits)


def bytes_per_token(path):
    """Every weight that decoding one token reads, without the embedding lookup and the idle experts."""
    reader = gguf.GGUFReader(path)
    experts = {key.rpartition(".")[2]: field for key, field in reader.fields.items() if "expert" in key}
    active = experts["expert_used_count"].contents() / experts["expert_count"].contents() if experts else 1
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    return round(sum(size * (active if "_exps" in name else 1) for name, size in sizes.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="holds ids.npy, and receives the logits")
    parser.add_argument("files", nargs="+", help="each as TYPE=FILE.gguf")
    given = parser.parse_args()
    ids = np.load(given.folder / "ids.npy")
    if not (given.folder / "float32.npy").exists():
        np.save(given.folder / "float32.npy", float32_logits(given.model, ids))
    for kind, path in (file.split("=", 1) for file in given.files):
        if not (given.folder / f"{kind}.json").exists():
            np.save(given.folder / f"{kind}.npy", llama_cpp_logits(path, ids))
            (given.folder / f"{kind}.json").write_text(json.dumps({"bytes_per_token": bytes_per_token(path)}))


if __name__ == "__main__":
    main()
