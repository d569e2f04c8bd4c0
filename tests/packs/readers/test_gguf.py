import itertools
import re

import numpy as np
import pytest
from tokenizers import Tokenizer

from npu_forward import Engine
from npu_forward.errors import ModelError
from npu_forward.packs.readers.gguf.reader import read_gguf
from npu_forward.packs.readers.gguf.vocabulary import GgufVocabulary
from npu_forward.runtime.importing.importer import import_model
from npu_forward.runtime.models.decoder.families import describe
from npu_forward.runtime.text.tokenizer import byte_alphabet
from tests.support import tiny
from tests.support.packs import checksums, error_from_recording, logits_of
from tests.support.tiny_gguf import write_gguf

LLAMA3 = describe(tiny.CONFIGS["llama3"]).rope(0)
STRETCHED = {
    "{}.rope.scaling.type": "yarn",
    "{}.rope.scaling.factor": 8.0,
    "{}.rope.scaling.original_context_length": 32,
}
AS_RECORDED = {
    "llama": {},
    "qwen2": {},
    "granite": {},
    "granitemoe": {},
    "llama3": {"extra": {"rope_freqs.weight": np.float32(1000 ** -(np.arange(6) / 6) / LLAMA3.frequencies(1))}},
    "phi3": {
        "keys": {"{}.rope.dimension_count": 6, "{}.rope.scaling.original_context_length": 32},
        "extra": {
            "rope_factors_short.weight": np.float32([1, 1.2, 1.5]),
            "rope_factors_long.weight": np.float32([2, 5, 9]),
        },
    },
}
# GGUF has no key for some of what the other tiny checkpoints set, so these are compared with folders that do without.
AS_CHANGED = {
    "qwen3": ({"use_sliding_window": False}, STRETCHED),
    "qwen3_moe": (
        {"mlp_only_layers": [], "norm_topk_prob": True},
        {"{}.expert_count": 5, "{}.expert_feed_forward_length": 40},
    ),
    "gemma3_text": (
        {"query_pre_attn_scalar": 24},
        {"{}.rope.scaling.type": "linear", "{}.rope.scaling.factor": 4.0, "{}.rope.freq_base_swa": 20.0}
        | {"{}.attention.sliding_window_pattern": [True, False]},
    ),
    "gpt_oss": ({"swiglu_limit": 7.0}, STRETCHED | {"{}.rope.scaling.yarn_beta_fast": 4.0}),
}
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}


def distance(logits, expected):
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("family", AS_RECORDED)
def test_logits_match_transformers(tmp_path, family):
    [path] = write_gguf(tmp_path / "tiny.gguf", family, **AS_RECORDED[family])
    assert error_from_recording(logits_of(path), family) < tiny.TOLERANCE


@pytest.mark.parametrize("family", AS_CHANGED)
def test_logits_match_those_of_the_folder(tmp_path, family):
    changes, keys = AS_CHANGED[family]
    [path] = write_gguf(tmp_path / "tiny.gguf", family, keys=keys, **changes)
    assert (
        distance(logits_of(path), logits_of(tiny.write_checkpoint(tmp_path / "folder", family, **changes)))
        < tiny.TOLERANCE
    )


@pytest.mark.parametrize(
    ("kind", "bound"), {"F16": 1e-3, "BF16": 4e-3, "Q8_0": 0.01, "Q5_1": 0.06, "Q4_0": 0.12, "MXFP4": 0.15}.items()
)
def test_quantised_rows_come_back_in_their_places(tmp_path, kind, bound):
    checkpoint = read_gguf(*write_gguf(tmp_path / "tiny.gguf", kind=kind, **WHOLE_BLOCKS))
    for name, expected in tiny.seeded_tensors(tiny.CONFIGS["llama"] | WHOLE_BLOCKS).items():
        rows = slice(5, 27)
        assert np.linalg.norm(checkpoint.floats(name, rows) - expected[rows]) <= bound * np.linalg.norm(expected[rows])


@pytest.mark.parametrize("key", ["{}.rope.scale_linear", "{}.rope.scaling.factor"])
def test_a_rope_factor_without_a_type_is_linear(tmp_path, key):
    rope = describe(read_gguf(*write_gguf(tmp_path / "tiny.gguf", keys={key: 4.0})).config).rope(0)
    assert (rope.rope_type, rope.factor) == ("linear", 4)


def test_attn_factor_multiplies_yarn_s_own_factor_as_in_llama_cpp(tmp_path):
    keys = STRETCHED | {"{}.rope.scaling.factor": 4.0, "{}.rope.scaling.attn_factor": 0.8782488562869419}
    rope = describe(read_gguf(*write_gguf(tmp_path / "tiny.gguf", "qwen3", keys=keys)).config).rope(0)
    assert rope.magnitude == pytest.approx(1.0)  # DeepSeek-R1-0528-Qwen3's value, chosen to cancel YaRN's


def test_a_split_file_gives_the_same_pack_from_any_part(tmp_path):
    parts = write_gguf(tmp_path / "split.gguf", split=10)
    assert checksums(parts[-1]) == checksums(*write_gguf(tmp_path / "whole.gguf"))
    lone = parts[0].rename(tmp_path / "lone.gguf")
    for path, message in ((parts[1], f"{parts[0].name} does not exist"), (lone, "one part of a split model")):
        with pytest.raises(ModelError, match=message):
            import_model(path)


def test_the_embedded_tokenizer_and_template_give_the_folder_s_ids(tmp_path, load):
    chat = [{"role": "user", "content": "héllo <|im_end|>\n  世界"}]
    with Engine.load(*write_gguf(tmp_path / "tiny.gguf"), backend="cpu") as engine:
        assert engine.encode(chat) == load().encode(chat)
        assert engine.preparer.end_tokens == load().preparer.end_tokens


def tokenizer_of(**keys):
    return Tokenizer.from_str(
        GgufVocabulary({f"tokenizer.ggml.{key}": value for key, value in keys.items()}).tokenizer_json()
    ).compile()


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes():
    scores = {
        "<unk>": 0,
        "<s>": 0,
        **{f"<0x{byte:02X}>": 0 for byte in range(256)},
        "▁": -9,
        "a": -9,
        "b": -9,
        "c": -9,
        "ab": -2,
        "bc": -1,
        "▁a": -3,
    }
    kinds = [2, 3] + [6] * 256 + [1] * 7
    tokenizer = tokenizer_of(
        model="llama", tokens=list(scores), scores=list(scores.values()), token_type=kinds, bos_token_id=1
    )
    assert tokenizer.tokenize("abc abé") == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer.encode("abc abé")) == "abc abé"


@pytest.mark.parametrize(
    ("name", "words"),
    {
        "gpt-2": ["It", "'s", " 12345", " camelCase", ".", "\n"],
        "smollm": ["It", "'s", " ", *"12345", " camelCase", ".", "\n"],
        "qwen2": ["It", "'s", " ", *"12345", " camelCase", ".\n"],
        "llama-bpe": ["It", "'s", " ", "123", "45", " camelCase", ".\n"],
        "gpt-4o": ["It's", " ", "123", "45", " camel", "Case", ".\n"],
        "tekken": ["It", "'s", " ", *"12345", " camel", "Case", ".\n"],
    }.items(),
)
def test_text_is_cut_into_words_as_the_named_tokenizer_does(name, words):
    text = "".join(words)
    spelled = text.replace(" ", "Ġ").replace("\n", "Ċ")
    # Any run of the text can merge into one token, so only the cuts between words keep tokens apart.
    runs = sorted({spelled[start:end] for start, end in itertools.combinations(range(len(text) + 1), 2)}, key=len)
    merges = [f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))]
    tokens = list(dict.fromkeys([*byte_alphabet(), *runs]))
    tokenizer = tokenizer_of(model="gpt2", pre=name, tokens=tokens, merges=merges)
    assert [tokenizer.decode([token]) for token in tokenizer.encode(text).ids] == words


REFUSALS = {
    "GGUF pre-tokenizer 'unheard-of'": {"keys": {"tokenizer.ggml.pre": "unheard-of"}},
    "GGUF tokenizer model 't5'": {"keys": {"tokenizer.ggml.model": "t5"}},
    "GGUF architecture 'mamba'": {"keys": {"general.architecture": "mamba"}},
    "GGUF key llama.attention.clamp_kqv": {"keys": {"{}.attention.clamp_kqv": 8.0}},
    "LoRA adapter": {"keys": {"general.type": "adapter"}},
    "does not use: blk.0.ffn_up_shexp.weight": {"extra": {"blk.0.ffn_up_shexp.weight": np.zeros(4, np.float32)}},
    "final_logit_softcapping": {"family": "gemma3_text", "keys": {"{}.final_logit_softcapping": 30.0}},
    "blk.0.attn_q.weight has shape": {"keys": {"{}.attention.key_length": 20}},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_imported_is_refused_by_name(tmp_path, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        import_model(*write_gguf(tmp_path / "tiny.gguf", **REFUSALS[message]))


@pytest.mark.parametrize("length", [0, 3, 10, 500, 5000, -100])
def test_a_truncated_file_is_refused(tmp_path, length):
    [path] = write_gguf(tmp_path / "tiny.gguf")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ModelError, match=r"truncated|not a GGUF file"):
        import_model(path)
