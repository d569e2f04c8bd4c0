"""Records transformers' attention for the tiny checkpoints: `python -m tests.support.record_attention`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny import PROMPT, write_checkpoint

for family in ("llama", "gpt_oss"):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        checkpoint = write_checkpoint(Path(folder), family)
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
        layers = model(torch.tensor([PROMPT]), output_attentions=True).attentions
    over_heads = torch.cat(layers).sum(dim=1).numpy()  # (layers, queries, keys)
    np.save(Path(__file__).parents[1] / "recorded" / f"{family}.attention.npy", over_heads.astype(np.float16))
