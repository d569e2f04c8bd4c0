"""How the context size and a model's rope scaling bear on each other."""

import pytest

from npu_forward import Engine
from npu_forward.errors import InputError
from tests.support.batches import megabytes
from tests.support.tiny import PROMPT, random_ids, write_checkpoint


def test_yarn_allows_its_stretched_length_though_the_config_keeps_the_original(tmp_path):
    checkpoint = write_checkpoint(tmp_path, "qwen3", max_position_embeddings=32)  # stretched 8 times
    with Engine.load(checkpoint, backend="cpu", ctx_size=256) as engine:
        assert len(engine.generate(random_ids(250), ignore_eos=True).ids) == 6
    with pytest.raises(InputError, match="ctx_size 257 is more than the model's context of 256"):
        Engine.load(checkpoint, backend="cpu", ctx_size=257)


def test_longrope_chooses_its_factors_by_the_context_size_and_not_by_the_pool(load):
    ids, large = PROMPT[:20], load("phi3")
    small = load("phi3", kv_pool_mb=megabytes(large.batcher, 32))
    assert small.batcher.forward.context == 32
    assert small.logits(ids).tobytes() == large.logits(ids).tobytes()
    assert load("phi3", ctx_size=32).logits(ids).tobytes() != large.logits(ids).tobytes()
