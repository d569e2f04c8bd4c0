"""Sizes at the limits run, and those past them are refused by name."""

import numpy as np
import pytest

from npu_forward import Engine, InputError, ModelError
from npu_forward.runtime.evaluation import divergence
from tests.support import tiny
from tests.support.packs import edit_json

HUGE = 10**30


@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 4096},
        {"num_attention_heads": 512, "num_key_value_heads": 1, "head_dim": 2},
        {"max_position_embeddings": HUGE},
        {"vocab_size": HUGE},
    ],
)
def test_a_config_past_the_limits_is_refused_by_name(tmp_path, changes):
    edit_json(tiny.write_checkpoint(tmp_path) / "config.json", **changes)
    with pytest.raises(ModelError, match=next(iter(changes))):
        Engine.load(tmp_path)


def test_the_largest_heads_run(tmp_path):
    changes = {"head_dim": 512, "num_attention_heads": 128, "num_key_value_heads": 1, "num_hidden_layers": 1}
    folder = tiny.write_checkpoint(tmp_path, **changes)
    (folder / "tokenizer.json").unlink()  # so that it is not calibrated, which would take long
    with Engine.load(folder, backend="cpu") as engine:
        ids = tiny.random_ids(300)
        assert np.array_equal(engine.logits(ids)[:5], engine.logits(ids[:5]))
        assert engine.attention_scores(ids).sum() == pytest.approx(128, rel=0.01)


@pytest.mark.parametrize("name", ["ctx_size", "kv_budget", "kv_group", "kv_pool_mb", "prefix_cache_mb", "threads"])
def test_a_huge_loading_option_is_refused_by_name(load, name):
    with pytest.raises(InputError, match=name):
        load(**{name: HUGE}, kv="u8")


def test_a_pool_larger_than_the_machine_s_memory_is_refused_by_name(load):
    with pytest.raises(InputError, match="kv_pool_mb"):
        load(kv_pool_mb=1 << 24)


@pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty", "seed"])
def test_a_huge_sampling_option_is_refused_by_name(load, name):
    with pytest.raises(InputError, match=name):
        load().generate([1], **{name: 10**60})


def test_huge_options_that_have_a_meaning_keep_it(load):
    done = load(ctx_size=8).generate([1], max_tokens=HUGE, top_k=HUGE, temperature=1e300, ignore_eos=True)
    assert len(done.ids) == 7


def test_keys_with_large_biases_are_only_offered_the_formats_that_keep_their_accuracy(tmp_path):
    def enlarge_biases(tensors):
        tensors["model.layers.0.self_attn.k_proj.bias"][[15, 31]] = 120, -120

    folder = tiny.write_checkpoint(tmp_path, "qwen2", edit=enlarge_biases, head_dim=32, rope_theta=1e6)
    for options in ({"kv": "i8"}, {"kv": "u8", "kv_keys": "token"}, {"kv": "u4", "kv_keys": "token"}):
        with pytest.raises(InputError, match="biases of up to 12"):
            Engine.load(folder, **options)
    with Engine.load(folder) as plain, Engine.load(folder, kv="u8") as by_channel:
        rows = zip(plain.logits(tiny.random_ids(200)), by_channel.logits(tiny.random_ids(200)), strict=True)
        assert np.mean([divergence(*pair) for pair in rows]) < 0.0005
