"""`Engine.attention_scores`."""

import numpy as np
import pytest

from npu_forward.errors import InputError
from npu_forward.kernels.attention.steps import Scoring
from npu_forward.runtime.models.decoder.mixer import Chunk
from tests.support import tiny
from tests.support.tiny import PROMPT, random_ids

HEADS = 6


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("window", [1, 5, 48])
def test_scores_are_sums_of_the_attention_that_transformers_reports(load, family, window):
    expected = np.load(tiny.RECORDED / f"{family}.attention.npy")[:, -window:].sum(axis=1, dtype=np.float64)
    found = load(family).attention_scores(PROMPT, window)
    assert found.dtype == np.float32
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize(("window", "queries"), [(None, 1), (0, 0), (1, 1), (10, 10), (260, 260), (261, 260)])
def test_the_window_is_the_last_tokens_of_the_prompt_across_chunks(load, window, queries):
    scores = load().attention_scores(random_ids(260), window)
    assert scores.shape == (2, 260)
    np.testing.assert_allclose(scores.sum(axis=1), HEADS * queries, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"kv": "u4"}, {"family": "gpt_oss"}, {"sparse_prefill": 0.5}])
def test_scores_are_the_same_bits_on_any_number_of_threads(load, options):
    found = {load(threads=threads, **options).attention_scores(random_ids(777), 30).tobytes() for threads in (1, 2, 5)}
    assert len(found) == 1


def test_asking_for_scores_changes_no_logit(load):
    engine, ids = load(), random_ids(200)
    expected, forward, mass = engine.logits(ids), engine.batcher.forward, np.zeros((2, 224), np.int64)
    logits = forward.run([Chunk(ids, forward.new_cache(), 3, scoring=Scoring(mass, 150))])
    assert logits.tobytes() == expected[-3:].tobytes()
    assert mass[:, :200].all()


@pytest.mark.parametrize("window", [-1, 1.5, "3"])
def test_a_window_that_is_no_count_is_refused(load, window):
    with pytest.raises(InputError, match="window is a number of tokens"):
        load().attention_scores([1, 2, 3], window)
