"""A tiny seeded Whisper, which babbles lower-case words, and recordings for it."""

import json
import string
import zlib

import av
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

from npu_forward.runtime.models.whisper.config import describe
from npu_forward.runtime.models.whisper.convert import speech_recipes
from npu_forward.runtime.text.tokenizer import byte_alphabet

SYMBOLS = [*sorted(byte_alphabet()), *(f"Ġ{letter}" for letter in string.ascii_lowercase)]
SPECIAL_TOKENS = [
    *("endoftext", "startoftranscript", "en", "de", "zh", "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
]
END = len(SYMBOLS)
ZERO = END + len(SPECIAL_TOKENS)  # the first timestamp
CONFIG = {
    "model_type": "whisper",
    "d_model": 64,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 192,
    "decoder_ffn_dim": 128,
    "num_mel_bins": 80,
    "vocab_size": ZERO + 1501,
    "max_target_positions": 448,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END),
    "decoder_start_token_id": END + 1,
}
_SPOKEN = {*string.ascii_lowercase, ".", ",", *SYMBOLS[256:]}
GENERATION_CONFIG = {
    "alignment_heads": [[0, 1], [1, 0], [1, 1]],
    "suppress_tokens": [index for index, symbol in enumerate(SYMBOLS) if symbol not in _SPOKEN],
}


def speech_tensors(config):
    tensors = {}
    for recipe in speech_recipes(describe(config)):
        for name, shape in recipe.shapes().items():
            values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
            if name.endswith("norm.weight"):
                values = 1 + 0.3 * values
            elif "embed_positions" not in name:
                values *= 0.3 if len(shape) == 1 else values[0].size ** -0.5
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values *= 2  # so that attention is far from uniform
            tensors[name] = values.astype(np.float32)
    tensors["model.decoder.layer_norm.weight"] *= 10  # sure of itself, so that attempts are seldom retried
    tensors["model.decoder.embed_tokens.weight"][END:] *= 0.33  # and fonder of text than of stopping
    return tensors


def speech_tokenizer():
    merges = [tuple(symbol) for symbol in SYMBOLS[256:]]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(SYMBOLS)}, merges, byte_level=True))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL_TOKENS])
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    return tokenizer


def write_speech_checkpoint(folder, generation_changes=None, **config_changes):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(speech_tensors(CONFIG), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | config_changes))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION_CONFIG | (generation_changes or {})))
    speech_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def chirp(seconds=2.0, rate=16_000):
    """A tone that wanders in pitch and loudness, the same at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * 900 * time + 600 * np.sin(5 * time)) * np.sin(2 * time + 1)).astype(np.float32)


def write_audio(path, seconds=2.0, *, rate=16_000, layout="mono", codec=None, samples=None):
    """The suffix chooses the format."""
    samples = chirp(seconds, rate) if samples is None else samples
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec or container.default_audio_codec, rate, layout=layout)
        container.start_encoding()
        channels = np.tile(samples, (av.AudioLayout(layout).nb_channels, 1))
        for first in range(0, len(samples), 4096):
            frame = av.AudioFrame.from_ndarray(channels[:, first : first + 4096].copy(), "fltp", layout)
            frame.rate, frame.pts = rate, first
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
