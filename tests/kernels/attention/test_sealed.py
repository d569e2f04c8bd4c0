"""The quantised caches. Their bytes are decoded here by other code, and attention is checked on what that finds."""

import numpy as np
import pytest

from npu_forward.kernels.attention.pages import BLOCK
from npu_forward.kernels.program.team import Team
from tests.support.attention import (
    FORMATS,
    Rig,
    Tokens,
    assert_close,
    causal,
    decoded,
    mass_of,
    new_scoring,
    random_tokens,
    sealed_oracle,
)

every_format = pytest.mark.parametrize("cache_format", FORMATS.values(), ids=FORMATS)


def awkward_tokens(length, size=64):
    """With an outlier channel, a constant token, a zero token and a zero channel."""
    queries, keys, values = random_tokens(length, size=size)
    keys[:, :, 5] += 30
    queries[:, :, 5] *= 0.1
    keys[3:4], values[3:4] = 0.7, -1.3
    keys[4:5] = values[4:5] = keys[:, :, 7] = 0
    return Tokens(queries, keys, values)


def half_steps(floats, by_channel, bits, symmetric, group):
    """Half of each value's step, for (slots, heads, size)."""
    slots, heads, size = floats.shape
    shape, axis = ((-1, BLOCK, heads, size), 1) if by_channel else ((slots, heads, -1, group or size), 3)
    groups = floats.reshape(shape)
    if symmetric:
        steps = np.abs(groups).max(axis, keepdims=True) / 127
    else:
        steps = np.ptp(groups, axis, keepdims=True) / (2**bits - 1)
    return np.broadcast_to(steps / 2, groups.shape).reshape(floats.shape)


@every_format
@pytest.mark.parametrize("group", [0, 32])
def test_every_stored_value_is_within_half_a_step(team, cache_format, group):
    tokens, cache_format = awkward_tokens(96), cache_format | {"group": group}
    rig = Rig(team, tokens, cache_format=cache_format)
    rig.attend(tokens, cache=(cache := rig.new_cache()))
    keys, values = decoded(rig, cache, cache_format)
    by_channel, *how = (cache_format[name] for name in ("keys_by_channel", "bits", "symmetric", "group"))
    # Steps are whole int16 codes, and the value was one before: two such codes cover both roundings.
    key_codes = np.linalg.norm(tokens.keys, axis=2).max() / 24_000
    value_codes = np.abs(tokens.values).max(axis=2, keepdims=True) / 8150
    assert (np.abs(keys - tokens.keys) <= half_steps(tokens.keys, by_channel, *how) + 2 * key_codes).all()
    assert (np.abs(values - tokens.values) <= half_steps(tokens.values, False, *how) + 2 * value_codes + 1e-20).all()


@every_format
@pytest.mark.parametrize(("length", "size"), [(1, 64), (31, 64), (32, 64), (33, 64), (64, 40), (65, 12), (300, 96)])
def test_a_query_reads_earlier_blocks_quantised_and_its_own_exactly(team, cache_format, length, size):
    tokens = random_tokens(length, size=size)
    rig = Rig(team, tokens, cache_format=cache_format)
    found = rig.attend(tokens, cache=(cache := rig.new_cache()))
    assert_close(found, sealed_oracle(tokens, *decoded(rig, cache, cache_format))[0])


@pytest.mark.parametrize("name", ["u8", "u4"])
def test_sinks_windows_and_scores_work_on_a_quantised_cache(team, name):
    tokens, sinks = random_tokens(200), np.array([-1, 0.5, 2, 4], np.float32)
    rig, scoring = Rig(team, tokens, cache_format=FORMATS[name], window=70, sinks=sinks), new_scoring(200, 50)
    found = rig.attend(tokens, cache=(cache := rig.new_cache()), scoring=scoring)
    expected, probabilities = sealed_oracle(tokens, *decoded(rig, cache, FORMATS[name]), causal(200, 70), sinks)
    assert_close(found, expected)
    np.testing.assert_allclose(mass_of(scoring)[:200], probabilities[:, -50:].sum(axis=(0, 1)), rtol=1e-3, atol=1e-9)


@every_format
def test_any_chunking_gives_the_same_bytes_and_results(team, cache_format):
    tokens = awkward_tokens(300)

    def run(team, chunk):
        rig = Rig(team, tokens, cache_format=cache_format)
        outputs = rig.attend(tokens, chunk, cache := rig.new_cache())
        return outputs.tobytes(), rig.pool.memory[cache.table[: 300 // BLOCK]].tobytes()

    expected = run(Team(1), 256)
    for chunk in (1, 7, 32, 33):
        assert run(team, chunk) == expected, chunk


@every_format
def test_a_later_token_changes_no_earlier_result(team, cache_format):
    tokens = random_tokens(64)
    rig = Rig(team, tokens, cache_format=cache_format)
    before = rig.attend(tokens)
    tokens.keys[63] *= 50
    tokens.values[63] *= 50
    assert rig.attend(tokens)[:63].tobytes() == before[:63].tobytes()


@pytest.mark.parametrize("name", ["u8", "u4", "u4 by token", "i8"])
def test_the_largest_sums_do_not_wrap_after_quantising(team, name):
    """Equal weights on values at both ends of their range, and keys along the query."""
    values = np.tile(np.where(np.arange(64) % 5, 1, -0.993).astype(np.float32), (290, 1, 1))
    keys = np.tile(np.eye(64, dtype=np.float32)[0] - np.eye(64, dtype=np.float32)[1] * 0.01, (290, 1, 1))
    tokens = Tokens(keys * 8, keys, values)
    rig = Rig(team, tokens, cache_format=FORMATS[name])
    found = rig.attend(tokens, cache=(cache := rig.new_cache()))
    assert_close(found, sealed_oracle(tokens, *decoded(rig, cache, FORMATS[name]))[0])
    assert_close(found, values, 0.02)
