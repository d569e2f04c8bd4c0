"""Tiny seeded checkpoints. Their widths are no multiple of 64, and no bias or norm weight is neutral."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from npu_forward.runtime.families import describe

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 256 to 258, after the bytes
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_COMMON = {
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 259,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
}
CONFIGS = {
    "llama": _COMMON | {"model_type": "llama", "head_dim": 40, "attention_bias": True, "mlp_bias": True},
    "qwen2": _COMMON | {"model_type": "qwen2", "tie_word_embeddings": True},
}
PROMPT = np.random.RandomState(0).randint(0, 256, 48).tolist()  # the ids of the recorded logits


def seeded_tensors(config):
    tensors = {}
    for recipe in describe(config).recipes():
        for name, shape in recipe.shapes().items():
            values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
            if "norm" in name:
                values = 1 + 0.3 * values
            else:
                values *= 0.3 if len(shape) == 1 else shape[-1] ** -0.5
            tensors[name] = values.astype(np.float32)
    return tensors


def byte_tokenizer():
    """One token for each byte, in the order of their printable stand-ins."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_checkpoint(folder, family="llama", *, edit=None, template=CHATML, **config_changes):
    """`edit` may change the tensors in place before they are saved."""
    config = CONFIGS[family] | config_changes
    tensors = seeded_tensors(config)
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    tokenizer_config = {"eos_token": "<|endoftext|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def random_ids(length, seed=0):
    return np.random.RandomState(seed).randint(0, 256, length).tolist()
