"""A Hugging Face checkpoint as a float32 model of the openai-whisper package."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from whisper.model import ModelDimensions, Whisper

_RENAMES = {  # applied in this order
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    r"encoder\.layer_norm": "encoder.ln_post",
    "layer_norm": "ln",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def load_model(checkpoint: Path) -> Whisper:
    config = json.loads((checkpoint / "config.json").read_text())
    encoder = [config[key] for key in ("d_model", "encoder_attention_heads", "encoder_layers")]
    decoder = [config[key] for key in ("d_model", "decoder_attention_heads", "decoder_layers")]
    model = Whisper(ModelDimensions(config["num_mel_bins"], 1500, *encoder, config["vocab_size"], 448, *decoder))
    model.load_state_dict(
        {_renamed(name): value for name, value in load_file(checkpoint / "model.safetensors").items()}
    )
    heads = torch.zeros(config["decoder_layers"], config["decoder_attention_heads"], dtype=torch.bool)
    for layer, head in json.loads((checkpoint / "generation_config.json").read_text())["alignment_heads"]:
        heads[layer, head] = True
    model.register_buffer("alignment_heads", heads.to_sparse(), persistent=False)
    return model.eval()
