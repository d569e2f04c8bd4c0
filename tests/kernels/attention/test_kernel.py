"""The kernel on the 16-bit cache, against float64."""

import numpy as np
import pytest

from npu_forward.kernels.attention.kernel import LogitTap
from npu_forward.kernels.program.team import Team
from tests.support.attention import Rig, Tokens, assert_close, causal, logits_of, oracle, random_tokens

SINKS = np.array([-1.5, 0.5, 2, 4], np.float32)  # heads that share a KV head have different ones


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(2, 2, 64), (9, 3, 64), (7, 1, 128), (4, 2, 12), (2, 1, 80), (2, 1, 256)]
)
def test_causal_attention_matches_the_oracle(team, heads, kv_heads, size):
    tokens = random_tokens(290, heads, kv_heads, size)
    assert_close(Rig(team, tokens).attend(tokens), oracle(tokens))


def test_more_heads_to_a_kv_head_than_one_task_takes(team):
    tokens = random_tokens(35, 130, 1, 16)
    assert_close(Rig(team, tokens).attend(tokens), oracle(tokens))


@pytest.mark.parametrize("window", [0, 128])
@pytest.mark.parametrize("sinks", [None, SINKS], ids=["plain", "sinks"])
def test_chunks_threads_and_keys_split_between_tasks_change_no_bit(team, window, sinks):
    tokens = random_tokens(600)
    expected = Rig(Team(1), tokens, window=window, sinks=sinks).attend(tokens)
    rig = Rig(team, tokens, window=window, sinks=sinks)
    for chunk in (1, 7, 32, 33, 256):
        assert rig.attend(tokens, chunk).tobytes() == expected.tobytes(), chunk


@pytest.mark.parametrize("keys", [1, 15, 16, 17, 32, 33, 250])
def test_non_causal_rows_see_every_key(team, keys):
    tokens = random_tokens(keys)
    assert_close(Rig(team, tokens).attend(tokens, keys=keys), oracle(tokens, np.True_))


@pytest.mark.parametrize("rows", [1, 5, 200])
def test_cross_attention_reads_stored_keys_and_shows_its_logits(team, rows):
    stored, asking = random_tokens(530), random_tokens(rows, seed=1)
    rig = Rig(team, stored, tap=LogitTap(np.zeros((256, 2, 530), np.float32), np.array([-1, 1, -1, 0]), 2, 530))
    cache = rig.new_cache()
    rig.attend(stored, cache=cache)
    found = rig.attend(asking, cache=cache, keys=530)  # its own keys land past those that it sees
    assert_close(found, oracle(Tokens(asking.queries, stored.keys, stored.values), np.True_))
    shown = rig.tap.logits[:rows].transpose(1, 0, 2) * np.log(2)
    np.testing.assert_allclose(shown, logits_of(asking.queries, stored.keys)[[3, 1]], atol=2e-3)


@pytest.mark.parametrize("chunk", [1, 256])
@pytest.mark.parametrize(("window", "length"), [(128, 127), (128, 128), (128, 129), (1, 40), (33, 300), (300, 700)])
def test_a_sliding_window_ends_at_the_row_itself(team, window, length, chunk):
    tokens = random_tokens(length)
    assert_close(Rig(team, tokens, window=window).attend(tokens, chunk), oracle(tokens, causal(length, window)))


def test_a_sliding_window_runs_in_a_pool_much_smaller_than_its_sequence(team):
    tokens = random_tokens(700)
    assert_close(Rig(team, tokens, window=40, pages=5).attend(tokens, 20), oracle(tokens, causal(700, 40)))


def test_a_sink_is_one_more_column_of_the_softmax(team):
    tokens = random_tokens(300)
    assert_close(Rig(team, tokens, sinks=SINKS).attend(tokens), oracle(tokens, sinks=SINKS))


@pytest.mark.parametrize("sink", [-np.inf, -1e5])
def test_a_sink_far_below_every_logit_is_plain_attention(team, sink):
    tokens = random_tokens(40)
    with_sinks = Rig(team, tokens, sinks=np.full(4, sink, np.float32)).attend(tokens)
    assert with_sinks.tobytes() == Rig(team, tokens).attend(tokens).tobytes()


def test_a_huge_sink_takes_everything_and_stays_finite(team):
    tokens = random_tokens(40)
    assert np.abs(Rig(team, tokens, sinks=np.full(4, 1e5, np.float32)).attend(tokens)).max() < 1e-20


def test_a_sink_level_with_the_only_key_halves_its_value(team):
    tokens = random_tokens(1)
    sinks = logits_of(tokens.queries, tokens.keys).ravel().astype(np.float32)
    assert_close(Rig(team, tokens, sinks=sinks).attend(tokens), np.repeat(tokens.values, 2, axis=1) / 2)


@pytest.mark.parametrize("size", [2, 64, 256])
@pytest.mark.parametrize("pattern", ["flat", "one channel"])
def test_the_largest_products_of_queries_and_keys_do_not_wrap(team, size, pattern):
    """Every key is the query or its opposite, so a wrapped product would favour the wrong ones."""
    direction = np.ones(size, np.float32) / size**0.5 if pattern == "flat" else np.eye(size, dtype=np.float32)[1]
    signs = np.where(np.arange(70) % 3, 1, -1).astype(np.float32)[:, None, None]
    queries = np.tile(direction * size**0.5, (70, 1, 1))
    tokens = Tokens(queries, signs * direction * 3, random_tokens(70, 1, 1, size).values + 2)
    assert_close(Rig(team, tokens).attend(tokens), oracle(tokens))


@pytest.mark.parametrize("attended", [1, 8, 9, 256])
@pytest.mark.parametrize("value", [-1, 1])
def test_the_largest_sums_of_values_do_not_wrap(team, attended, value):
    """Equal weights on values that are all at their peak."""
    keys = np.where(np.arange(256) < attended, 9, -9).astype(np.float32)[:, None, None] * np.ones(64, np.float32)
    tokens = Tokens(np.ones_like(keys), keys, np.full_like(keys, value))
    assert_close(Rig(team, tokens).attend(tokens), oracle(tokens))


@pytest.mark.parametrize("magnitude", [0, 1e-30, 1e-6, 1e6])
def test_extreme_queries_and_keys_give_a_mean_of_the_values(team, magnitude):
    queries, keys, values = random_tokens(70)
    found = Rig(team, Tokens(queries, keys, values)).attend(Tokens(queries * magnitude, keys * magnitude, values))
    assert_close(found, oracle(Tokens(queries * magnitude, keys * magnitude, values)))


def test_values_of_very_different_sizes_keep_their_precision(team):
    queries, keys, values = random_tokens(300)
    sizes = 10 ** np.random.RandomState(1).uniform(-6, 6, (300, 2, 1)).astype(np.float32)
    sizes[5:9] = 0
    tokens = Tokens(queries, keys, values * sizes)
    assert_close(Rig(team, tokens).attend(tokens), oracle(tokens))


def test_the_last_rows_of_a_very_long_sequence_match_the_oracle(team):
    tokens = random_tokens(33_000, 1, 1, 32)
    rig = Rig(team, tokens, pages=1040)
    in_a_chunk = rig.attend(tokens.cut(0, 32_999), cache=(cache := rig.new_cache()))[-3:]
    alone = rig.attend(tokens.cut(32_999, 33_000), cache=cache)
    visible = np.arange(33_000) <= np.arange(32_996, 33_000)[:, None]
    assert_close(np.concatenate([in_a_chunk, alone]), oracle(tokens._replace(queries=tokens.queries[-4:]), visible))
