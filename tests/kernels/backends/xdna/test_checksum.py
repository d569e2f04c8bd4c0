import numpy as np
import pytest

from npu_forward.kernels.backends.xdna.checksum import Checksums
from npu_forward.kernels.backends.xdna.manifest import Tile


@pytest.mark.parametrize("damage", [None, "a bit", "two top bits", "a swap", "another row"])
def test_only_right_sums_pass(team, damage):
    random, tile = np.random.RandomState(0), Tile(640, 256)
    activations = random.randint(-127, 128, (5, 1000), np.int8)[:, 64:640]
    weights = random.randint(-127, 128, (192, 1000), np.int8)[:, 64:640]
    results = random.randint(-99, 99, (5, tile.outputs), np.int32)  # the padding is not looked at
    results[:, :192] = right = activations.astype(np.int32) @ weights.T
    match damage:
        case "a bit":
            results[4, 191] ^= 1
        case "two top bits":
            results[0, :2] ^= np.int32(-(2**31))
        case "a swap":
            results[2, [3, 4]] = results[2, [4, 3]]
        case "another row":
            results[1] = results[0]
    checksums, sums = Checksums(team, 256), np.ones((5, 300), np.int32)
    arguments = results.ctypes.data, tile.outputs, activations, checksums.of(weights, [64, 192])[192], sums[:, 8:200]
    assert checksums.collect(*arguments, adds=True) == (damage is None)
    if damage is None:
        assert (sums[:, 8:200] == right + 1).all()
        assert checksums.collect(*arguments, adds=False)
        assert (sums == np.pad(right, [(0, 0), (8, 100)], constant_values=1)).all()
