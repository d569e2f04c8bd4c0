"""The half of recording that runs beside transformers, in float32. It imports nothing of this project.

The checkpoints are in the working folder, the other inputs come on stdin, and the argument is the folder to write to.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

RECORDED = Path(sys.argv[1])
EXACTLY = {"dtype": torch.float32, "attn_implementation": "eager"}


def record_text(families, prompt):
    """Logits, attention for two families, and each config as transformers writes it."""
    lines = []
    for family in families:
        model, problems = transformers.AutoModelForCausalLM.from_pretrained(family, output_loading_info=True, **EXACTLY)
        assert not any(problems.values()), problems
        result = model(torch.tensor([prompt]), output_attentions=True)
        np.save(RECORDED / f"{family}.npy", result.logits[0].numpy())
        if family in ("llama", "gpt_oss"):
            over_heads = torch.cat(result.attentions).sum(dim=1)  # (layers, queries, keys)
            np.save(RECORDED / f"{family}.attention.npy", over_heads.half().numpy())
        config = json.loads(model.config.to_json_string()) | {"_name_or_path": ""}
        lines.append(f"{json.dumps(family)}: {json.dumps(config)}")
    (RECORDED / "configs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_ids(models, texts, chats):
    recorded = {}
    for model in models:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        chat_ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        recorded[model] = {"raw": tokenizer(texts).input_ids, "chat": chat_ids}
    (RECORDED / "awkward_ids.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


def record_speech(samples, tokens, rows, frames, heads):
    features = {}
    for bins in (80, 128):
        extract = transformers.WhisperFeatureExtractor(bins)
        features[bins] = extract(np.float32(samples), sampling_rate=16_000, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained("whisper", **EXACTLY)
    result = model(features[80], decoder_input_ids=torch.tensor([tokens]), output_attentions=True)
    attention = [result.cross_attentions[layer][0, head, rows] for layer, head in heads]
    np.savez_compressed(
        RECORDED / "whisper.npz",
        logits=result.logits[0, rows].half(),
        log_attention=torch.stack(attention, 1).log().half(),
        **{f"features_{bins}": values[0].T[frames] for bins, values in features.items()},
    )


given = json.load(sys.stdin)
with torch.no_grad():
    record_text(**given["text"])
    record_ids(**given["ids"])
    record_speech(**given["speech"])
