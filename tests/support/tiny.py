"""Tiny seeded checkpoints. Their widths are no multiple of 64, and no bias or norm weight is neutral."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

from npu_forward.runtime.models.decoder.families import describe, recipes
from npu_forward.runtime.text.tokenizer import byte_alphabet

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
_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 32}
_WINDOW = {"sliding_window": 9}
_EXPERTS = {"num_experts_per_tok": 3, "intermediate_size": 40}
_GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 2}
_CHANGES = {
    "llama": {"head_dim": 40, "attention_bias": True, "mlp_bias": True},
    "llama3": {
        "model_type": "llama",
        "rope_scaling": _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": _WINDOW,
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": _WINDOW
    | {
        "head_dim": 24,
        "use_sliding_window": True,
        "max_window_layers": 1,
        "rope_scaling": _STRETCHED | {"type": "yarn"},
    },
    "qwen3_moe": {"head_dim": 24, "num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
    | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "phi3": {
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 32,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 5.0, 9.0]},
    },
    "gemma3_text": _WINDOW
    | {"head_dim": 24, "query_pre_attn_scalar": 48, "sliding_window_pattern": 2, "rope_local_base_freq": 20.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS | {"num_local_experts": 5, "tie_word_embeddings": True},
    "gpt_oss": _WINDOW
    | _EXPERTS
    | {"num_local_experts": 5, "head_dim": 24, "swiglu_limit": 1.0}
    | {"rope_scaling": _STRETCHED | {"rope_type": "yarn", "truncate": False, "beta_fast": 4.0, "beta_slow": 1.0}},
}
CONFIGS = {family: _COMMON | {"model_type": family} | changes for family, changes in _CHANGES.items()}
RECORDED = Path(__file__).parents[1] / "recorded"
TOLERANCE = 0.055  # for `packs.error_from_recording`; int8 rounding alone costs 0.015 to 0.045
PROMPT = np.random.RandomState(0).randint(0, 256, 48).tolist()  # the ids of the recorded logits


def seeded_tensors(config):
    """One tensor for each linear layer, as in Llama's checkpoints."""
    tensors, decoder = {}, describe(config)
    for recipe in recipes.everything(decoder):
        for name, shape in recipe.shapes().items():
            values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
            if "norm" in name:
                values = 1 - decoder.norm_offset + 0.3 * values
            elif "sinks" in name:
                values += 2
            else:
                values *= 0.3 if len(shape) == 1 else shape[-1] ** -0.5
            tensors[name] = values.astype(np.float32)
    return tensors


def fuse(tensors, parts, fused, join=np.concatenate):
    """Replace the tensors whose names differ only in `parts` by one."""
    for name in [name for name in tensors if parts[0] in name]:
        tensors[name.replace(parts[0], fused)] = join([tensors.pop(name.replace(parts[0], part)) for part in parts])


def as_published(tensors, config):
    """Fused, stacked and named as the family's own checkpoints are."""
    family, renamed = config["model_type"], {}
    if family in ("phi3", "granitemoe"):
        fuse(tensors, [".gate_proj", ".up_proj"], ".gate_up_proj")
    if family == "phi3":
        fuse(tensors, [".q_proj", ".k_proj", ".v_proj"], ".qkv_proj")
    if family == "granitemoe":
        renamed = {"experts.gate_up_proj": "input_linear", "experts.down_proj": "output_linear"}
        renamed |= {".gate.": ".router.layer.", ".mlp.": ".block_sparse_moe."}
    if family == "gpt_oss":
        fuse(
            tensors,
            [".gate_proj", ".up_proj"],
            ".gate_up_proj",
            lambda pair: np.stack(pair, 1).reshape(-1, *pair[0].shape[1:]),
        )
        tensors = {name: tensor.T if ".experts." in name else tensor for name, tensor in tensors.items()}
        renamed = {".gate.": ".router."}
        for matrix in ("gate_up_proj", "down_proj"):
            renamed |= {f"{matrix}.weight": matrix, f"{matrix}.bias": f"{matrix}_bias"}
    if family in ("granitemoe", "gpt_oss"):
        fuse(tensors, [f".experts.{expert}." for expert in range(config["num_local_experts"])], ".experts.", np.stack)
    for old, new in renamed.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def byte_tokenizer():
    """One token for each byte, in the order of their printable stand-ins."""
    alphabet = sorted(byte_alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, [], byte_level=True))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_checkpoint(folder, family="llama", *, edit=None, template=CHATML, **config_changes):
    """`edit` may change the tensors in place before they are saved."""
    config = CONFIGS[family] | config_changes
    tensors = as_published(seeded_tensors(config), config)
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
