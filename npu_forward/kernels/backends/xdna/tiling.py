"""How a matrix, or its leading columns, is cut into the tiles that there are instruction streams for."""

from collections.abc import Collection
from typing import NamedTuple

from npu_forward.kernels.backends.xdna.manifest import Limits, Tile


class TileBlock(NamedTuple):
    """The part of a matrix that one run multiplies."""

    first_input: int
    first_output: int
    outputs: int
    tile: Tile  # what it is padded to

    @property
    def corner(self) -> tuple[int, int]:
        return self.first_input, self.first_output

    @property
    def input_range(self) -> slice:
        return slice(self.first_input, self.first_input + self.tile.inputs)

    @property
    def output_range(self) -> slice:
        return slice(self.first_output, self.first_output + self.outputs)


class Tiling:
    """For one shape of matrix. Its rows are output columns, so a smaller tile can run on a larger one's buffer."""

    def __init__(self, inputs: int, outputs: int, limits: Limits, built: Collection[Tile]) -> None:
        self._inputs = inputs
        self.whole = whole = limits.tile(inputs, outputs)
        cut_tiles = {cut: tile for cut, tile in limits.cut_tiles(inputs, outputs).items() if tile in built}
        self.cuts = tuple(cut_tiles)
        self.tiles = sorted({whole, *cut_tiles.values()})
        self._blocks: dict[int, list[TileBlock]] = {}

    def blocks(self, outputs: int) -> list[TileBlock]:
        """Those of the first `outputs` columns. Each is padded to the smallest tile that holds it."""
        if outputs not in self._blocks:
            self._blocks[outputs] = [
                self._block(first_input, first_output, min(self.whole.outputs, outputs - first_output))
                for first_input, first_output in self.whole.corners(self._inputs, outputs)
            ]
        return self._blocks[outputs]

    def size(self, outputs: int) -> int:
        """Bytes that the first `outputs` columns take on the device."""
        return sum(block.tile.size for block in self.blocks(outputs))

    def _block(self, first_input: int, first_output: int, outputs: int) -> TileBlock:
        return TileBlock(
            first_input, first_output, outputs, next(tile for tile in self.tiles if tile.outputs >= outputs)
        )
