"""Score output, against sums of float64 probabilities."""

import numpy as np
import pytest

from npu_forward.kernels.program.team import Team
from tests.support.attention import Rig, causal, logits_of, mass_of, new_scoring, random_tokens, softmax


def expected_mass(tokens, queries, window=0, sinks=None):
    length = len(tokens.queries)
    probabilities = softmax(logits_of(tokens.queries, tokens.keys), causal(length, window), sinks)
    return probabilities[:, length - queries :].sum(axis=(0, 1))


def test_each_span_of_a_batch_has_its_own_window_cut_to_its_new_rows(team):
    tokens = random_tokens(310)
    rig, chunks = Rig(team, tokens), []
    windows = {(): 1, (0,): 0, (1,): 1, (9,): 9, (40,): 40, (41,): 40}  # what is asked: the queries that score
    for window in windows:
        rig.attend(tokens.cut(0, 270), cache=(cache := rig.new_cache()))
        chunks.append((tokens.cut(270, 310), cache, {"scoring": new_scoring(310, *window)}))
    rig.run(*chunks)
    for (_, _, fields), queries in zip(chunks, windows.values(), strict=True):
        mass = mass_of(fields["scoring"])
        np.testing.assert_allclose(mass[:310], expected_mass(tokens, queries), rtol=1e-3)
        assert mass.sum() == pytest.approx(4 * queries, rel=1e-5)


def test_sinks_take_their_share_and_keys_outside_the_window_get_none(team):
    tokens, sinks, scoring = random_tokens(400), np.array([0, 1, 3, 5], np.float32), new_scoring(400, 100)
    rig = Rig(team, tokens, window=40, sinks=sinks)
    rig.attend(tokens.cut(0, 200), cache=(cache := rig.new_cache()))
    rig.attend(tokens.cut(200, 400), cache=cache, scoring=scoring)
    np.testing.assert_allclose(mass_of(scoring)[:400], expected_mass(tokens, 100, 40, sinks), rtol=1e-3)


@pytest.mark.parametrize("length", [*range(257, 273, 3), 288])
def test_threads_and_chunks_change_no_bit_and_scoring_changes_no_result(team, length):
    tokens, found = random_tokens(length, 6, 2), set()
    plain = Rig(team, tokens).attend(tokens)
    for threads, chunk in ((Team(1), 256), (team, 256), (team, 7), (Team(4), 100)):
        scoring = new_scoring(length, 256)
        assert Rig(threads, tokens).attend(tokens, chunk, scoring=scoring).tobytes() == plain.tobytes()
        found.add(scoring.mass.tobytes())
    assert len(found) == 1
    np.testing.assert_allclose(mass_of(scoring)[:length], expected_mass(tokens, length), rtol=1e-3)
    assert not scoring.mass[0, length:].any()
