"""XAttention: the choice of blocks against antidiagonals indexed one by one, and the result under that choice."""

import itertools

import numpy as np
import pytest

from npu_forward.kernels.program.team import Team
from tests.support.attention import (
    FORMATS,
    Rig,
    Tokens,
    assert_close,
    causal,
    decoded,
    logits_of,
    oracle,
    random_tokens,
    sealed_oracle,
)

X, S = 64, 8


def peaked_tokens(length, size=64):
    """Logits that are spread widely enough for blocks to differ in mass."""
    queries, keys, values = random_tokens(length, size=size)
    return Tokens(queries * 4, keys * 1.5, values)


def run(rig, tokens, sparse_end, chunk=256, cache=None):
    """The result, and which blocks were kept (heads, query blocks, key blocks)."""
    cache, blocks, outputs = cache or rig.new_cache(), sparse_end // X, []
    kept = np.zeros((tokens.queries.shape[1], blocks, blocks), bool)
    for start in range(0, len(tokens.queries), chunk):
        rig.attention.selection.kept[:] = 0
        outputs.append(rig.run((tokens.cut(start, start + chunk), cache, {"sparse_end": sparse_end})))
        for item, block in enumerate(range(start // X, min((start + chunk) // X, blocks))):
            kept[:, block] = rig.attention.selection.kept[item, :, :blocks]
    return np.concatenate(outputs), kept


def chosen_blocks(logits, threshold):
    heads, runs, blocks = len(logits), logits.shape[1] // S, logits.shape[1] // X
    estimates = np.full((heads, runs, runs), -np.inf)
    for a in range(runs):
        for b in range(a + 1):
            estimates[:, a, b] = sum(logits[:, a * S + S - 1 - r, b * S + r] for r in range(S)) / S
    powers = np.exp(estimates - estimates.max(axis=2, keepdims=True))
    masses = (
        (powers / powers.sum(axis=2, keepdims=True)).reshape(heads, blocks, X // S, blocks, X // S).sum(axis=(2, 4))
    )
    kept = np.zeros(masses.shape, bool)
    for head, block in np.ndindex(heads, blocks):
        mass, row = masses[head, block], kept[head, block]
        row[[0, block]] = True
        for other in sorted(range(1, block), key=lambda other: -mass[other]):
            row[other] = mass[row].sum() < threshold * mass.sum()
    return kept


def visible_under(kept, length):
    visible, end = np.ones((len(kept), length, length), bool), kept.shape[1] * X
    visible[:, :end, :end] = kept.repeat(X, axis=1).repeat(X, axis=2)
    return visible & causal(length)


@pytest.mark.parametrize(("length", "end", "size", "threshold"), [(549, 448, 40, 0.8), (1153, 1152, 64, 0.5)])
def test_blocks_and_results_match_the_oracle(team, length, end, size, threshold):
    tokens, sinks = peaked_tokens(length, size), np.array([0, 2, 6, 9], np.float32)
    found, kept = run(Rig(team, tokens, sparse=threshold, sinks=sinks), tokens, end)
    np.testing.assert_array_equal(kept, chosen_blocks(logits_of(tokens.queries[:end], tokens.keys[:end]), threshold))
    assert (kept[0] != kept[1]).any(), "heads that share a KV head choose for themselves"
    assert_close(found, oracle(tokens, visible_under(kept, length), sinks), 3e-3)


def test_a_quantised_cache_is_estimated_as_stored_except_in_the_block_itself(team):
    tokens = peaked_tokens(640)
    rig = Rig(team, tokens, sparse=0.7, cache_format=FORMATS["u4"])
    found, kept = run(rig, tokens, 640, cache=(cache := rig.new_cache()))
    keys, values = decoded(rig, cache, FORMATS["u4"])
    own = np.equal.outer(np.arange(640) // X, np.arange(640) // X)
    logits = np.where(own, logits_of(tokens.queries, tokens.keys), logits_of(tokens.queries, keys))
    np.testing.assert_array_equal(kept, chosen_blocks(logits, 0.7))
    assert_close(found, sealed_oracle(tokens, keys, values, visible_under(kept, 640))[0], 3e-3)


def test_masks_grow_with_the_threshold_from_the_first_and_diagonal_blocks_to_all_earlier_ones(team):
    tokens = random_tokens(512)
    results = [run(Rig(team, tokens, sparse=threshold), tokens, 512) for threshold in (1e-9, 0.5, 0.8, 0.999)]
    masks = [kept for _, kept in results]
    assert (masks[0] == (np.eye(8, dtype=bool) | (np.arange(8) == 0))).all()
    assert (masks[-1] == np.tri(8, dtype=bool)).all()
    assert all((less <= more).all() and less.sum() < more.sum() for less, more in itertools.pairwise(masks))
    dense = Rig(team, tokens).attend(tokens)
    assert results[-1][0].tobytes() == dense.tobytes()
    assert results[0][0][: 2 * X].tobytes() == dense[: 2 * X].tobytes()


def test_a_tie_goes_to_the_earlier_block(team):
    queries, keys, values = random_tokens(512)
    tokens = Tokens(queries * 0, keys, values)
    _, kept = run(Rig(team, tokens, sparse=0.5), tokens, 512)
    assert (kept[:, 7] == [1, 1, 1, 1, 0, 0, 0, 1]).all()


def test_a_planted_distant_key_is_found(team):
    tokens = random_tokens(768)
    tokens.keys[3 * X + 21] = 12
    tokens.queries[11 * X :] += 1
    _, kept = run(Rig(team, tokens, sparse=0.5), tokens, 768)
    assert (np.flatnonzero(kept[:, 11].any(axis=0)) == [0, 3, 11]).all()


def test_aligned_chunks_and_threads_change_no_bit(team):
    tokens = peaked_tokens(549)
    expected, _ = run(Rig(Team(1), tokens, sparse=0.6), tokens, 448)
    for chunk in (64, 192):
        assert run(Rig(team, tokens, sparse=0.6), tokens, 448, chunk)[0].tobytes() == expected.tobytes()


def test_a_sliding_layer_stays_dense(team):
    tokens = peaked_tokens(512)
    found, _ = run(Rig(team, tokens, sparse=0.01, window=300), tokens, 512)
    assert found.tobytes() == Rig(team, tokens, window=300).attend(tokens).tobytes()
