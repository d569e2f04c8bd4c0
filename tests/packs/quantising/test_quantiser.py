import numpy as np
import pytest

from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.steps.rounding import rotate_row
from npu_forward.packs.format.pack import Tensors
from npu_forward.packs.quantising import matrices
from npu_forward.packs.quantising.quantiser import Quantiser
from npu_forward.packs.quantising.statistics import InputProfile, InputStatistics
from npu_forward.weight_formats import FORMATS

WIDTH, OUTPUTS = 192, 128
RANDOM = np.random.RandomState(0)
WEIGHTS = RANDOM.standard_normal((OUTPUTS, WIDTH)).astype(np.float32)
BASIS = RANDOM.standard_normal((WIDTH, WIDTH)) / np.arange(1, WIDTH + 1)[:, None] ** 0.75


def activations(seed, rows=2000):
    """Correlated channels with a mean, as a model's are."""
    return (np.random.RandomState(seed).standard_normal((rows, WIDTH)) @ BASIS + 1).astype(np.float32)


def profile_of(rows, with_covariance=True):
    seen = InputStatistics(WIDTH)
    seen.add(rows)
    return seen.profile(lambda: (WEIGHTS.astype(np.float64) ** 2).sum(axis=0), with_covariance)


def weight_error(team, profile, weights):
    """Of the projection's result on new activations, which are left unrounded."""
    quantiser, tensors, rows = (
        Quantiser(team, "p", WEIGHTS.shape, weight_format=FORMATS[weights]),
        Tensors("test"),
        activations(1),
    )
    quantiser.prepare(profile)
    quantiser.fill(0, np.split(WEIGHTS, 2), None)
    tensors.add_tensors(quantiser.tensors())
    projection, expected = tensors.projection("p", WIDTH, OUTPUTS), rows @ WEIGHTS.T
    team.run_steps(Step(rotate_row, rows, projection.rotation, times=len(rows)))
    integers = projection.weights.untiled()
    assert np.array_equal(projection.weights.column_sums[0], integers.sum(axis=1)) and integers.min() >= -127
    return np.linalg.norm(rows @ integers.T * projection.scales + projection.bias - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("weights", "lloyd_max_error"), [("int4", 0.0975), ("int5", 0.0500), ("int6", 0.0254)])
def test_levels_alone_cost_what_the_best_gaussian_codebook_does(team, weights, lloyd_max_error):
    assert weight_error(team, InputProfile.neutral(WIDTH), weights) == pytest.approx(lloyd_max_error, rel=0.15)


@pytest.mark.parametrize("weights", FORMATS)
def test_error_feedback_removes_most_of_the_error_on_correlated_inputs(team, weights):
    profile = profile_of(activations(0))
    without = weight_error(team, profile._replace(covariance=np.eye(WIDTH, dtype=np.float32)), weights)
    assert weight_error(team, profile, weights) < 0.65 * without


def test_huge_first_tokens_are_smoothed_and_swamp_nothing_else(team):
    rows = activations(0)
    usual = profile_of(rows)
    rows[::250, 5] = 3000
    spiked = profile_of(rows)
    assert spiked.smoothing[5] > 5 * usual.smoothing[5]
    assert spiked.centre == pytest.approx(usual.centre, abs=0.05)
    assert weight_error(team, spiked, "int4") < 1.6 * weight_error(team, usual, "int4")


def test_blocked_products_and_factors_match_numpy_s():
    rows = np.random.RandomState(0).standard_normal((3000, 1344)).astype(np.float32)
    product = matrices.gram(rows)
    np.testing.assert_allclose(product, rows.T @ rows, atol=0.01)
    upper = np.linalg.cholesky(product[::-1, ::-1].astype(np.float64))[::-1, ::-1]
    np.testing.assert_allclose(np.tril(matrices.unit_lower_factor(product)), (upper / upper.diagonal()).T, atol=1e-5)
    assert np.array_equal(matrices.transpose(rows[:1344].copy()), rows[:1344].T)
