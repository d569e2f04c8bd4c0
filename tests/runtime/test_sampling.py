from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_forward import InputError, ModelError
from npu_forward.runtime.options import GenerationOptions
from npu_forward.runtime.sampling import Sampler, draw, logprobs_of


def logits_of(*probabilities):
    return np.log(np.array(probabilities, np.float32))


def plain_distribution(logits, temperature, top_k, top_p, min_p):
    """By a full stable sort, in float64."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    weights[weights < min_p] = 0
    probabilities = np.zeros(len(logits))
    probabilities[order] = weights / weights.sum()
    return probabilities


@given(
    seed=st.integers(0, 999),
    size=st.sampled_from([1, 5, 256, 257, 3000]),
    temperature=st.sampled_from([0.3, 1, 2.5]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([0.013, 0.613, 0.951, 1]),
    min_p=st.sampled_from([0, 0.11]),
)
def test_a_draw_is_the_token_at_that_share_of_the_distribution(seed, size, **options):
    logits = np.round(np.random.RandomState(seed).standard_normal(size) * 3).astype(np.float32)  # many ties
    probabilities = plain_distribution(logits, **options)
    middles = np.cumsum(probabilities) - probabilities / 2
    for token in np.flatnonzero(probabilities > 1e-5)[::7]:
        assert draw(logits, GenerationOptions(**options), middles[token]) == token
    for share in (0, 1 - 2**-53):
        assert probabilities[draw(logits, GenerationOptions(**options), share)] > 0


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 0}])
def test_ties_go_to_the_lower_id(options):
    sampler = Sampler(GenerationOptions(**options), [])
    assert {sampler.choose(logits_of(0.1, 0.3, 0.3, 0.3), position) for position in range(20)} == {1}


def test_a_draw_depends_on_seed_choice_and_position_alone():
    def draws(seed, choice, positions):
        sampler = Sampler(GenerationOptions(temperature=1, seed=seed), [], choice)
        return {position: sampler.choose(logits_of(0.5, 0.3, 0.2), position) for position in positions}

    first = draws(1, 0, range(2000))
    assert first == draws(1, 0, reversed(range(2000)))
    assert first != draws(2, 0, range(2000))
    assert first != draws(1, 1, range(2000))
    counts = Counter(first.values())
    np.testing.assert_allclose([counts[token] / 2000 for token in range(3)], [0.5, 0.3, 0.2], atol=0.04)


@pytest.mark.parametrize("temperature", [1e-300, 1e-5, 1e300])
def test_extreme_temperatures_never_pick_a_masked_token(temperature):
    logits = np.array([-np.inf, 50, -np.inf], np.float32)
    assert Sampler(GenerationOptions(temperature=temperature), []).choose(logits, 0) == 1


def test_penalties_and_bias():
    options = GenerationOptions(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 7})
    sampler = Sampler(options, prompt=[0, 1])
    sampler.accept(2)
    sampler.accept(2)
    logits = np.array([4, -4, 4, 4, 4], np.float32)
    sampler.adjust(logits)
    assert logits.tolist() == [2, -8, 1, 11, 4]


def test_logprobs_are_the_log_softmax():
    found = logprobs_of(logits_of(0.1, 0.5, 0.2, 0.2) + 30, token=0, top=2)
    assert [token for token, _ in found.top] == [1, 2]
    np.testing.assert_allclose(np.exp([found.chosen, *(value for _, value in found.top)]), [0.1, 0.5, 0.2], rtol=1e-5)


def test_nan_logits_are_an_error():
    with pytest.raises(ModelError, match="not finite"):
        Sampler(GenerationOptions(), []).choose(np.array([1, np.nan], np.float32), 0)


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"top_p": 2}, {"temperature": np.nan}, {"stop": ""}, {"colour": 1}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        GenerationOptions.of(**bad)
