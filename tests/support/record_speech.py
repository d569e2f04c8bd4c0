"""Records what transformers computes for the tiny Whisper, in float32. Needs torch and transformers.

python -m tests.support.record_speech
"""

import tempfile
from pathlib import Path

import numpy as np

from tests.support.tiny_speech import CONFIG, GENERATION_CONFIG, chirp, write_speech_checkpoint

RECORDED = Path(__file__).parents[1] / "recorded" / "whisper.npz"
TOKENS = np.random.RandomState(0).randint(0, CONFIG["vocab_size"], 447).tolist()
ROWS = [0, 1, 31, 32, 255, 256, 446]
FRAMES = [0, 1, 2, 100, 198, 199, 200, 201, 202, 2999]


def recording():
    return chirp() + np.random.RandomState(0).normal(0, 0.002, 32_000).astype(np.float32)


def main():
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    features = {
        bins: WhisperFeatureExtractor(bins)(recording(), sampling_rate=16_000, return_tensors="pt").input_features
        for bins in (80, 128)
    }
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        checkpoint = write_speech_checkpoint(Path(folder))
        model = WhisperForConditionalGeneration.from_pretrained(checkpoint, attn_implementation="eager")
        result = model(features[80], decoder_input_ids=torch.tensor([TOKENS]), output_attentions=True)
    attention = [result.cross_attentions[layer][0, head, ROWS] for layer, head in GENERATION_CONFIG["alignment_heads"]]
    np.savez_compressed(
        RECORDED,
        logits=result.logits[0, ROWS].half(),
        log_attention=torch.stack(attention, 1).log().half(),
        **{f"features_{bins}": values[0].T[FRAMES] for bins, values in features.items()},
    )


if __name__ == "__main__":
    main()
