"""Time and peak memory of an import and of a short answer, for a model or for random weights of Qwen2.5-7B's size."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.contestants import MODELS
from npu_forward.packs.format.manifest import read_manifest
from npu_forward.packs.readers.sources import source_of
from npu_forward.runtime.models.decoder.families import describe, recipes
from npu_forward.weight_formats import FORMATS

RANDOM_7B = "random-7b"
QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152_064,
    "rope_theta": 1e6,
}


def write_random_7b(folder):
    """15 GB. It borrows a tokenizer, so that it is calibrated as a real model is."""
    folder.mkdir()
    values = (np.random.default_rng(0).standard_normal(10_000_019, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    files = {}
    for index, recipe in enumerate(recipes.everything(describe(QWEN_7B))):
        tensors = {
            name: np.ones(shape, values.dtype)
            if "norm" in name
            else np.resize(values[index:], math.prod(shape)).reshape(shape)
            for name, shape in recipe.shapes().items()
        }
        save_file(tensors, folder / f"{index}.safetensors")
        files |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(QWEN_7B))
    shutil.copy(source_of(MODELS[0]).fetch()[0] / "tokenizer.json", folder)
    return folder


def measure(tool, *arguments):
    """Mapped pages count as memory."""
    started = time.perf_counter()
    command = [sys.executable, "-m", f"npu_forward.tools.{tool}", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{tool} failed")
    seconds, megabytes = time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6
    return f"{seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU), {megabytes:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a model that is already downloaded, or {RANDOM_7B}")
    parser.add_argument("--weights", choices=["auto", *FORMATS], default="auto")
    parser.add_argument("--keep", type=Path, help="a folder to leave the pack in")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = write_random_7b(Path(scratch, "model")) if given.model == RANDOM_7B else given.model
        pack = given.keep or Path(scratch, "pack")
        print("import:", measure("kit", "import", model, "--weights", given.weights, "-o", pack), flush=True)
        print(f"pack: {read_manifest(pack).size / 1e6:,.0f} MB")
        print("answer:", measure("run", "-m", pack, "--raw", "-n", 8, "--no-eos", "Once upon a time " * 8))


if __name__ == "__main__":
    main()
