import pytest

from npu_forward.kernels.backends.xdna.manifest import Limits


@pytest.mark.parametrize(
    ("output_step", "shape", "tile", "launches"),
    [
        (512, (576, 960), (640, 1024), 1),
        (256, (1536, 576), (1536, 768), 1),
        (512, (576, 49152), (640, 16384), 3),
        (512, (8192, 16384), (8192, 16384), 1),
        (512, (8256, 16448), (4224, 8704), 4),
        (256, (18944, 3584), (6400, 3584), 3),
    ],
)
def test_a_matrix_is_padded_and_split_into_equal_tiles(output_step, shape, tile, launches):
    found = Limits(input_step=128, output_step=output_step).tile(*shape)
    assert (found, len(found.corners(*shape))) == (tile, launches)
