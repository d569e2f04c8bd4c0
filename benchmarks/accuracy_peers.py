"""The other side of accuracy.py: one peer's logits for the same token ids. Runs in that peer's environment."""

import argparse
import json
from pathlib import Path

import numpy as np


def float32_logits(model, ids):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return np.stack([network(torch.from_numpy(row)[None]).logits[0].numpy() for row in ids])


def llama_cpp_logits(path, ids):
    import llama_cpp

    length = ids.shape[1]
    model = llama_cpp.Llama(str(path), n_ctx=length, n_batch=length, logits_all=True, verbose=False)
    logits = []
    for row in ids:
        model.reset()
        model.eval(row.tolist())
        logits.append(model.scores[:length].copy())
    return np.stack(logits)


def openvino_logits(path, ids, properties):
    import openvino

    request = openvino.Core().compile_model(path / "openvino_model.xml", "CPU", properties).create_infer_request()
    logits = []
    for row in ids[:, None]:
        request.reset_state()
        inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "position_ids": np.arange(row.size)[None]}
        logits.append(request.infer(inputs | {"beam_idx": np.zeros(1, np.int32)})["logits"][0])
    return np.stack(logits)


def gguf_bytes_per_token(path):
    """Every weight that decoding one token reads, without the embedding lookup and the idle experts."""
    import gguf

    reader = gguf.GGUFReader(path)
    experts = {key.rpartition(".")[2]: field for key, field in reader.fields.items() if "expert" in key}
    active = experts["expert_used_count"].contents() / experts["expert_count"].contents() if experts else 1
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    return round(sum(size * (active if "_exps" in name else 1) for name, size in sizes.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["transformers", "llama.cpp", "openvino"])
    parser.add_argument("model", type=Path)
    parser.add_argument("stem", type=Path, help="of the .npy and .json files to write, in a folder that has ids.npy")
    parser.add_argument("properties", type=json.loads, nargs="?", help="OpenVINO's")
    given = parser.parse_args()
    ids = np.load(given.stem.with_name("ids.npy"))
    if given.runtime == "transformers":
        logits, size = float32_logits(given.model, ids), None
    elif given.runtime == "llama.cpp":
        logits, size = llama_cpp_logits(given.model, ids), gguf_bytes_per_token(given.model)
    else:  # its whole file, which is what a token reads where the embedding is also the head
        logits = openvino_logits(given.model, ids, given.properties)
        size = (given.model / "openvino_model.bin").stat().st_size
    np.save(given.stem.with_suffix(".npy"), logits)
    given.stem.with_suffix(".json").write_text(json.dumps({"bytes_per_token": size}))


if __name__ == "__main__":
    main()
