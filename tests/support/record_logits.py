"""Records transformers' float32 logits for the tiny checkpoints, and their configs as it writes them.

Run `python -m tests.support.record_logits`.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny

configs = {}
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
    np.save(tiny.RECORDED / f"{family}.npy", logits)
    configs[family] = json.loads(model.config.to_json_string()) | {"_name_or_path": ""}
lines = (f"{json.dumps(family)}: {json.dumps(config)}" for family, config in configs.items())
(tiny.RECORDED / "configs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
