"""What a model family wants in its pack, and the conversion that follows it one tensor at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.buffers import padded, round_up
from npu_forward.kernels.team import Team
from npu_forward.kernels.weights import PANEL
from npu_forward.packs.checkpoint import Checkpoint
from npu_forward.packs.quantiser import quantise_projection
from npu_forward.packs.writer import PackWriter
from npu_forward.progress import track

_BLOCK_FLOATS = 1 << 20
Shapes = dict[str, tuple[int, ...]]


def _row_slices(rows: int, width: int) -> list[slice]:
    step = round_up(max(_BLOCK_FLOATS // width, 1), PANEL)
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


@dataclass(frozen=True)
class VectorRecipe:
    name: str
    source: str
    width: int

    def shapes(self) -> Shapes:
        return {self.source: (self.width,)}

    def write(self, checkpoint: Checkpoint, writer: PackWriter, _team: Team) -> None:
        writer.add_tensors({self.name: padded(checkpoint.floats(self.source), PANEL)})


@dataclass(frozen=True)
class TableRecipe:
    """An embedding, kept in the checkpoint's float type."""

    name: str
    source: str
    rows: int
    width: int

    def shapes(self) -> Shapes:
        return {self.source: (self.rows, self.width)}

    def write(self, checkpoint: Checkpoint, writer: PackWriter, _team: Team) -> None:
        for rows in _row_slices(self.rows, self.width):
            checkpoint.floats(self.source, rows)  # refuses NaN
        writer.end_shard()
        writer.add_tensors({self.name: checkpoint.stored(self.source)})
        writer.end_shard()


@dataclass(frozen=True)
class ProjectionRecipe:
    """Linear layers with one input, fused along their outputs."""

    name: str
    inputs: int
    layers: dict[str, int]  # the checkpoint's name, without ".weight", and the number of outputs
    has_bias: bool = False
    aligned: bool = False  # whether each layer starts on a panel of its own

    def shapes(self) -> Shapes:
        weights: Shapes = {f"{layer}.weight": (rows, self.inputs) for layer, rows in self.layers.items()}
        return weights | {f"{layer}.bias": (rows,) for layer, rows in self.layers.items() if self.has_bias}

    def write(self, checkpoint: Checkpoint, writer: PackWriter, team: Team) -> None:
        multiple = PANEL if self.aligned else 1
        bias = None
        if self.has_bias:
            bias = np.concatenate([padded(checkpoint.floats(f"{layer}.bias"), multiple) for layer in self.layers])
        shape = (sum(round_up(rows, multiple) for rows in self.layers.values()), self.inputs)
        writer.add_tensors(quantise_projection(team, self.name, self._blocks(checkpoint), shape, bias))

    def _blocks(self, checkpoint: Checkpoint) -> Iterator[NDArray[np.float32]]:
        carried = np.empty((0, self.inputs), np.float32)  # rows that do not fill a panel yet
        for layer, outputs in self.layers.items():
            for rows in _row_slices(outputs, self.inputs):
                block = checkpoint.floats(f"{layer}.weight", rows)
                block = padded(block, PANEL, 0) if self.aligned else block
                block = np.concatenate([carried, block]) if len(carried) else block
                whole, carried = np.split(block, [len(block) // PANEL * PANEL])
                if len(whole):
                    yield whole
        if len(carried):
            yield carried


Recipe = VectorRecipe | TableRecipe | ProjectionRecipe


def convert(
    checkpoint: Checkpoint, recipes: Sequence[Recipe], ignored: Sequence[str], writer: PackWriter, team: Team
) -> None:
    """Refuses a checkpoint with a tensor that no recipe reads, unless its name ends in one of `ignored`."""
    shapes = {name: shape for recipe in recipes for name, shape in recipe.shapes().items()}
    for name, shape in shapes.items():
        checkpoint.check_shape(name, shape)
    if unknown := sorted(name for name in checkpoint.names - shapes.keys() if not name.endswith(tuple(ignored))):
        raise ModelError(f"the checkpoint has a tensor that its architecture does not use: {unknown[0]}")
    for recipe in track(recipes, "importing"):
        recipe.write(checkpoint, writer, team)
    for name, text in checkpoint.texts().items():
        writer.add_text(name, text)
