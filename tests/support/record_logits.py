"""Records transformers' float32 logits for the tiny checkpoints: `python -m tests.support.record_logits`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny

for family in tiny.CONFIGS:
    with tempfile.TemporaryDirectory() as folder:
        model, report = AutoModelForCausalLM.from_pretrained(
            tiny.write_checkpoint(Path(folder), family),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        assert not any(report.values()), report
        with torch.no_grad():
            logits = model(torch.tensor([tiny.PROMPT])).logits[0].numpy()
    np.save(Path(__file__).parents[1] / "recorded" / f"{family}.npy", logits)
