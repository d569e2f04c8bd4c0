import numpy as np
import pytest

from npu_forward.kernels.program.compiler import compiled
from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.steps.projection import Input, quantise_row
from npu_forward.kernels.vector.lanes import exp2
from npu_forward.kernels.vector.memory import load, store
from npu_forward.packs.format.pack import rotation_of, rotation_parts


def quantised(team, rows, channel_scales, mix):
    codes, scales, shown = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float32), np.empty_like(rows)
    target = Input(rotation_of(channel_scales, mix), codes, scales, shown, True)
    team.run_steps(Step(quantise_row, rows, target, times=len(rows)))
    assert (shown == rows).all()
    return codes, scales


@pytest.mark.parametrize("width", [64, 128, 192, 320, 576, 960, 1024, 1536, 2048, 2240])
def test_rows_are_smoothed_rotated_and_rounded_to_nearest(team, width):
    random, parts = np.random.RandomState(width), rotation_parts(width)
    rows = random.standard_normal((3, width)).astype(np.float32)
    channel_scales = random.choice([-1, 1], width) / random.uniform(0.5, 2, width)
    mix = np.linalg.qr(random.standard_normal((parts, parts)))[0]
    hadamard = np.ones((1, 1))
    while len(hadamard) < width // parts:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard) / np.sqrt(2)
    expected = (rows * channel_scales) @ np.kron(mix, hadamard).T

    codes, scales = quantised(team, rows, channel_scales, mix)
    assert (np.abs(codes).max(axis=1) == 127).all()
    assert np.abs(codes - expected / scales[:, None]).max() < 0.501


def test_a_row_of_zeros_stays_zero(team):
    codes, scales = quantised(team, np.zeros((1, 64), np.float32), np.ones(64), np.ones((1, 1)))
    assert not codes.any()
    assert np.isfinite(scales).all()


@compiled
def powers_of_two(task, _scratch, values):
    store(values + 16 * task, exp2(load(values + 16 * task)))


def test_exp2_is_accurate_and_exact_at_whole_numbers(team):
    exponents = np.arange(-100, 100, 1 / 64, dtype=np.float32)
    values = exponents.copy()
    team.run_steps(Step(powers_of_two, values, times=len(values) // 16))
    np.testing.assert_allclose(values, np.exp2(exponents.astype(np.float64)), rtol=3e-7)
    assert (values[::64] == np.exp2(exponents[::64])).all()
