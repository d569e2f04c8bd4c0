import itertools
import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.steps.encoder import activate_frame
from npu_forward.kernels.steps.projection import Output
from npu_forward.runtime.models.whisper.aligner import affinities, first_columns


def test_gelu_is_the_exact_one(team):
    sums = np.r_[np.arange(-8184, 8184), -(2 ** np.arange(15, 31))].astype(np.int32)
    ones = np.ones(len(sums), np.float32)
    found = np.empty_like(ones)
    team.run_steps(Step(activate_frame, Output(sums, ones, ones / 1024, ones * 0, len(sums)), None, found))
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in sums / 1024]
    np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0)


def plain_affinities(logits):
    weights = np.exp2(logits.astype(np.float64))
    weights /= weights.sum(-1, keepdims=True)
    deviations = weights.std(0)
    scores = (weights - weights.mean(0)) / np.where(deviations > 1e-30, deviations, np.inf)
    if scores.shape[-1] > 3:
        scores = np.median(sliding_window_view(np.pad(scores, [(0, 0), (0, 0), (3, 3)], "reflect"), 7, -1), -1)
    return scores.mean(1)


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 15, 16, 17, 1500])
def test_affinities_follow_the_definition_whatever_lies_past_the_content(team, columns):
    logits = np.random.RandomState(columns).normal(0, 5, (9, 3, 1504)).astype(np.float32)
    expected = plain_affinities(logits[..., :columns])
    logits[..., columns:] = np.nan
    np.testing.assert_allclose(affinities(team, logits, columns)[:, :columns], expected, atol=1e-3)


def test_equal_rows_have_no_affinity(team):
    logits = np.tile(np.random.RandomState(0).normal(0, 5, (1, 2, 32)).astype(np.float32), (7, 1, 1))
    assert not affinities(team, logits, 32).any()


def best_path(matrix):
    """By trying every path: each row takes a run of columns that starts at, or just after, the last one's end."""
    rows, columns = matrix.shape
    best = (-np.inf, None)
    for ends in itertools.combinations_with_replacement(range(columns), rows - 1):
        for steps in itertools.product((0, 1), repeat=rows - 1):
            runs = list(zip([0, *np.add(ends, steps).astype(int).tolist()], [*ends, columns - 1], strict=True))
            if all(first <= last for first, last in runs):
                total = sum(matrix[row, first : last + 1].sum() for row, (first, last) in enumerate(runs))
                best = max(best, (total, [first for first, _ in runs]))
    return best[1]


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (4, 1), (3, 7), (4, 6), (5, 3)])
def test_time_warping_finds_the_best_path(team, shape):
    for seed in range(5):
        matrix = np.random.RandomState(seed).standard_normal(shape).astype(np.float32)
        assert first_columns(team, matrix, shape[1]) == best_path(matrix)


def test_a_tie_steps_left_even_when_that_is_dearer(team):
    assert first_columns(team, np.zeros((3, 4), np.float32), 4) == [0, 0, 0]
    assert first_columns(team, np.array([[1, 0], [-5, 1]], np.float32), 2) == [0, 0]
