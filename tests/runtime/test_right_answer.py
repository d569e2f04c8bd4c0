"""Logits against those that transformers gave in float32."""

from pathlib import Path

import numpy as np
import pytest

from npu_forward import Engine
from tests.support import tiny

TOLERANCE = 0.04  # root mean square error over root mean square logit; int8 rounding alone costs about 0.025


def error_from_recording(logits, family):
    recorded = np.load(Path(__file__).parents[1] / "recorded" / f"{family}.npy")
    return np.linalg.norm(logits - recorded) / np.linalg.norm(recorded)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_logits_match_transformers(load, family):
    assert error_from_recording(load(family).logits(tiny.PROMPT), family) < TOLERANCE


def neutralise(ending, value):
    def edit(tensors):
        for name in filter(lambda name: name.endswith(ending), tensors):
            tensors[name][:] = value

    return {"edit": edit}


@pytest.mark.parametrize(
    "fault",
    [
        {"rope_theta": 1e30},
        neutralise("q_proj.bias", 0),
        neutralise("v_proj.bias", 0),
        neutralise("1.input_layernorm.weight", 1),
        neutralise("model.norm.weight", 1),
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_tolerance_notices_a_dropped_feature(tmp_path, family, fault):
    with Engine.load(tiny.write_checkpoint(tmp_path, family, **fault)) as engine:
        assert error_from_recording(engine.logits(tiny.PROMPT), family) > TOLERANCE
