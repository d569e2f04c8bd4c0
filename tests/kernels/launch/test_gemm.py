"""The launch against NumPy's exact integer product."""

import numpy as np
import pytest

from npu_forward.kernels.launch import pattern_choice
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.launch.patterns import PAIRED, PLAIN, can_pair, plain_pattern
from npu_forward.kernels.launch.weights import Weights, tiled, tiled_codes
from npu_forward.weight_formats import FORMATS, MAX_INPUTS, WeightFormat

# The 4-bit weights of format 1 packs, which leave no headroom.
FULL_RANGE = WeightFormat((-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127))
TESTED = FORMATS | {"full range": FULL_RANGE}
CASES = [pytest.param(each, plain_pattern(each), id=name) for name, each in TESTED.items()]
CASES += [pytest.param(each, PAIRED, id=f"{name} paired") for name, each in TESTED.items() if can_pair(each)]
every_kernel = pytest.mark.parametrize(("weight_format", "pattern"), CASES)
needs_pairs = pytest.mark.skipif(not can_pair(FORMATS["int6"]), reason="this CPU has one pattern")


def levels_of(weight_format):
    return np.array(weight_format.levels or range(-127, 128), np.int8)


def weights_of(codes, weight_format):
    """The int8 matrices that these indices into the levels stand for, and their `Weights`."""
    matrices = levels_of(weight_format)[codes]
    if weight_format.levels is None:
        panels = [tiled(matrix) for matrix in matrices]
    else:
        panels = [tiled_codes(matrix.astype(np.uint8), weight_format.bits) for matrix in codes]
    return matrices, Weights("test", np.stack(panels), matrices.sum(axis=2, dtype=np.int32), weight_format)


def random_weights(random, shape, weight_format):
    return weights_of(random.randint(0, len(levels_of(weight_format)), shape), weight_format)


def random_rows(random, rows, weights):
    limit = weights.format.activation_limit
    return random.randint(-limit, limit + 1, (rows, weights.inputs)).astype(np.int8)


def launch(team, weights, activations, table, pattern, first_output=0):
    groups = RowGroups(len(table))
    groups.count[0], groups.table[:] = len(table), table
    sums = np.full((len(activations) + 1, weights.outputs), 12345, np.int32)
    team.run_steps(Launch(weights, activations, sums, groups, first_output, pattern))
    assert (sums[-1] == 12345).all()
    assert (sums[:, :first_output] == 12345).all()
    return sums[:-1, first_output:]


def exact(activations, matrix):
    return np.einsum("ri,oi->ro", activations.astype(np.int32), matrix.astype(np.int32))


@every_kernel
def test_any_number_of_rows_is_exact(team, weight_format, pattern):
    random = np.random.RandomState(0)
    [matrix], weights = random_weights(random, (1, 128, 1216), weight_format)
    assert (weights.untiled() == matrix).all()
    assert weights.panels.nbytes * 8 == matrix.size * weights.bits
    for rows in [*range(1, 20), 63, 64, 65, 127, 128, 129, 256, 385, 800]:
        activations = random_rows(random, rows, weights)
        assert (launch(team, weights, activations, [(0, 0, rows)], pattern) == exact(activations, matrix)).all(), rows


@every_kernel
def test_each_group_meets_its_own_matrix(team, weight_format, pattern):
    random = np.random.RandomState(1)
    matrices, weights = random_weights(random, (4, 128, 64), weight_format)
    activations = random_rows(random, 86, weights)
    table = [(3, 0, 1), (0, 1, 70), (2, 71, 9), (1, 80, 6)]
    expected = [exact(activations[first : first + rows], matrices[matrix]) for matrix, first, rows in table]
    assert (launch(team, weights, activations, table, pattern) == np.concatenate(expected)).all()


@every_kernel
@pytest.mark.parametrize("rows", [1, 7, 70])
def test_columns_before_the_first_output_are_left_alone(team, weight_format, pattern, rows):
    random = np.random.RandomState(2)
    [matrix], weights = random_weights(random, (1, 64 * 53, 64), weight_format)  # enough for runs of panels
    activations = random_rows(random, rows, weights)
    sums = launch(team, weights, activations, [(0, 0, rows)], pattern, first_output=192)
    assert (sums == exact(activations, matrix[192:])).all()


@every_kernel
@pytest.mark.parametrize("rows", [2, 6, 10])
def test_extreme_values_neither_saturate_nor_wrap(team, weight_format, pattern, rows):
    codes = np.zeros((1, 64, MAX_INPUTS), np.uint8)
    codes[0, ::2] = len(levels_of(weight_format)) - 1
    [matrix], weights = weights_of(codes, weight_format)
    activations = np.full((rows, MAX_INPUTS), weight_format.activation_limit, np.int8)
    activations[::2] *= -1
    assert (launch(team, weights, activations, [(0, 0, rows)], pattern) == exact(activations, matrix)).all()


def test_every_narrow_type_has_headroom_and_the_bits_of_its_name():
    for name, weight_format in FORMATS.items():
        assert name == f"int{weight_format.bits}"
        assert weight_format.has_headroom == (name != "int8")


@needs_pairs
@pytest.mark.parametrize("faster", [PLAIN, PAIRED])
def test_the_faster_pattern_is_measured_once_and_remembered(monkeypatch, tmp_path, faster):
    measurements = [{PLAIN: 2.0, PAIRED: 2.0} | {faster: 1.0}]
    monkeypatch.setattr(pattern_choice, "code_folder", lambda: tmp_path)
    monkeypatch.setattr(pattern_choice, "time_patterns", lambda _format: measurements.pop())
    as_a_new_process = pattern_choice.fastest_pattern.__wrapped__
    assert as_a_new_process(FORMATS["int6"]) == faster
    assert as_a_new_process(FORMATS["int4"]) == faster
    assert as_a_new_process(FULL_RANGE) == PLAIN
