"""Logits against those that transformers gave in float32."""

import itertools

import numpy as np
import pytest

from npu_forward import Engine
from tests.support import tiny
from tests.support.packs import error_from_recording
from tests.support.tiny import TOLERANCE

INT4_TOLERANCE = 0.45  # random weights leave error feedback little to use; unrelated logits are 1.4 away


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_logits_match_transformers(load, family):
    assert error_from_recording(load(family).logits(tiny.PROMPT), family) < TOLERANCE


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_int4_logits_stay_near_transformers(load, family):
    engine = load(family, weights="int4")
    assert "layers.0.attn_qkv.levels" in engine.pack.tensors
    assert error_from_recording(engine.logits(tiny.PROMPT), family) < INT4_TOLERANCE


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_every_further_bit_brings_the_logits_nearer(load, family):
    engines = [load(family, weights=weights) for weights in ("int4", "int5", "int6", "int8")]
    errors = [error_from_recording(engine.logits(tiny.PROMPT), family) for engine in engines]
    assert all(narrower > 1.3 * wider for narrower, wider in itertools.pairwise(errors))


def neutralise(ending, value):
    def edit(tensors):
        names = [name for name in tensors if name.endswith(ending)]
        assert names
        for name in names:
            tensors[name][:] = value

    return {"edit": edit}


def rope_with(family, **changes):
    return {"rope_scaling": tiny.CONFIGS[family]["rope_scaling"] | changes}


NO_SCALING = {"rope_scaling": {"rope_type": "default"}}
FAULTS = {
    "llama rope": {"rope_theta": 1e30},
    "llama query bias": neutralise("q_proj.bias", 0),
    "llama down bias": neutralise("down_proj.bias", 0),
    "llama norm": neutralise("1.input_layernorm.weight", 1),
    "llama final norm": neutralise("model.norm.weight", 1),
    "llama3 scaling": NO_SCALING,
    "llama3 band": rope_with("llama3", high_freq_factor=1.1),
    "mistral window": {"sliding_window": None},
    "mistral window's length": {"sliding_window": 10},
    "qwen2 value bias": neutralise("v_proj.bias", 0),
    "qwen3 query norm": neutralise("q_norm.weight", 1),
    "qwen3 key norm": neutralise("k_norm.weight", 1),
    "qwen3 window": {"use_sliding_window": False},
    "qwen3 full layers": {"max_window_layers": 0},
    "qwen3 scaling": NO_SCALING,
    "qwen3 yarn's magnitude": rope_with("qwen3", attention_factor=1),
    "qwen3_moe unnormalised shares": {"norm_topk_prob": True},
    "qwen3_moe expert": {"num_experts_per_tok": 2},
    "phi3 long factors": rope_with("phi3", long_factor=[1.0, 1.2, 1.5]),
    "phi3 longrope's magnitude": rope_with("phi3", attention_factor=1),
    "phi3 partial rotary": {"partial_rotary_factor": 1}
    | rope_with("phi3", short_factor=[1] * 6, long_factor=[2, 3, 5, 7, 9, 9]),
    "gemma3_text window": {"sliding_window": 1000},
    "gemma3_text local rope": {"rope_local_base_freq": 1000},
    "gemma3_text scaling": NO_SCALING,
    "gemma3_text query scale": {"query_pre_attn_scalar": 24},
    "gemma3_text branch norm": neutralise("post_feedforward_layernorm.weight", 0),
    "gemma3_text gelu": {"hidden_activation": "silu"},
    "granite embedding multiplier": {"embedding_multiplier": 1},
    "granite attention multiplier": {"attention_multiplier": 12**-0.5},
    "granite residual multiplier": {"residual_multiplier": 1},
    "granite logit scaling": {"logits_scaling": 1},
    "granitemoe expert": {"num_experts_per_tok": 2},
    "gpt_oss sinks": neutralise("sinks", -1e4),
    "gpt_oss window": {"sliding_window": 1000},
    "gpt_oss scaling": NO_SCALING,
    "gpt_oss clamps": {"swiglu_limit": 1e3},
    "gpt_oss gate's slope": {"swiglu_alpha": 1},
    "gpt_oss router bias": neutralise("router.bias", 0),
    "gpt_oss expert bias": neutralise("down_proj_bias", 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_tolerance_notices_a_dropped_feature(tmp_path, fault):
    family = fault.split()[0]
    with Engine.load(tiny.write_checkpoint(tmp_path, family, **FAULTS[fault]), backend="cpu") as engine:
        assert error_from_recording(engine.logits(tiny.PROMPT), family) > TOLERANCE


def test_a_short_context_takes_longrope_s_short_factors(load, tmp_path):
    ids, only_short = tiny.PROMPT[:32], rope_with("phi3", long_factor=[1.0, 1.2, 1.5])
    with Engine.load(tiny.write_checkpoint(tmp_path, "phi3", **only_short), backend="cpu", weights="int8") as engine:
        expected = engine.logits(ids)
    errors = [
        np.linalg.norm(load("phi3", ctx_size=size).logits(ids) - expected) / np.linalg.norm(expected)
        for size in (32, 33)
    ]
    assert errors[0] < TOLERANCE < errors[1]
