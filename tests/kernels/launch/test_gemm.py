"""The launch against NumPy's exact integer product."""

import numpy as np
import pytest

from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.weights import MAX_INPUTS, Weights, tiled, tiled_codes

LEVELS = np.array([-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127], np.int8)


def weights_of(matrices, codes=None):
    panels = np.stack([tiled(matrix) for matrix in matrices] if codes is None else [tiled_codes(c) for c in codes])
    return Weights("test", panels, matrices.sum(axis=2, dtype=np.int32), None if codes is None else LEVELS)


def random_weights(random, shape, bits):
    if bits == 8:
        matrices = random.randint(-127, 128, shape).astype(np.int8)
        return matrices, weights_of(matrices)
    codes = random.randint(0, 16, shape).astype(np.int8)
    return LEVELS[codes], weights_of(LEVELS[codes], codes)


def launch(team, weights, activations, table):
    groups = RowGroups(len(table))
    groups.count[0], groups.table[:] = len(table), table
    sums = np.full((len(activations) + 1, weights.outputs), 12345, np.int32)
    team.run_steps(Launch(weights, activations, sums, groups))
    assert (sums[-1] == 12345).all()
    return sums[:-1]


def exact(activations, matrix):
    return activations.astype(np.int64) @ matrix.T.astype(np.int64)


@pytest.mark.parametrize("bits", [8, 4])
def test_any_number_of_rows_is_exact(team, bits):
    random = np.random.RandomState(bits)
    matrices, weights = random_weights(random, (1, 192, 576), bits)
    assert (weights.untiled() == matrices[0]).all()
    for rows in [*range(1, 20), 63, 64, 65, 127, 128, 129, 256, 385, 1500]:
        activations = random.randint(-127, 128, (rows, 576)).astype(np.int8)
        assert (launch(team, weights, activations, [(0, 0, rows)]) == exact(activations, matrices[0])).all(), rows


@pytest.mark.parametrize("bits", [8, 4])
def test_each_group_meets_its_own_matrix(team, bits):
    random = np.random.RandomState(bits)
    matrices, weights = random_weights(random, (4, 128, 64), bits)
    activations = random.randint(-127, 128, (80, 64)).astype(np.int8)
    table = [(3, 0, 1), (0, 1, 70), (2, 71, 9)]
    expected = [exact(activations[first : first + rows], matrices[matrix]) for matrix, first, rows in table]
    assert (launch(team, weights, activations, table) == np.concatenate(expected)).all()


def test_extreme_values_neither_saturate_nor_wrap(team):
    matrices = np.full((1, 64, MAX_INPUTS), 127, np.int8)
    matrices[0, ::2] = -127
    activations = matrices[0, :2].copy()
    assert (launch(team, weights_of(matrices), activations, [(0, 0, 2)]) == exact(activations, matrices[0])).all()
