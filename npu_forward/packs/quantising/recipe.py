"""What a model family wants in its pack, and the conversion that follows it one tensor at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.buffers import padded, round_up
from npu_forward.kernels.program.team import Team
from npu_forward.packs.format.tensor_file import DTYPES
from npu_forward.packs.format.writer import PackWriter
from npu_forward.packs.quantising.quantiser import Quantiser
from npu_forward.packs.quantising.statistics import InputStatistics
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.progress import track
from npu_forward.weight_formats import BYTE_LIMIT, INT8, WeightFormat

_BLOCK_FLOATS = 1 << 19
Shapes = dict[str, tuple[int, ...]]


class Recipe(Protocol):
    def shapes(self) -> Shapes:
        """The checkpoint's tensors that it reads."""

    def write(self, checkpoint: Checkpoint, writer: PackWriter, team: Team, /) -> None: ...


def _row_slices(rows: int, width: int, multiple: int = PANEL) -> list[slice]:
    step = round_up(max(_BLOCK_FLOATS // width, 1), multiple)
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


@dataclass(frozen=True)
class VectorRecipe:
    """Floats that stay floats, with zeros after each row up to a whole panel."""

    name: str
    source: str
    width: int
    offset: float = 0  # added to every value
    rows: int | None = None  # None for a lone vector

    def shapes(self) -> Shapes:
        return {self.source: (self.width,) if self.rows is None else (self.rows, self.width)}

    def tensors(self, checkpoint: Checkpoint, _team: Team) -> dict[str, NDArray[Any]]:
        return {self.name: padded(checkpoint.floats(self.source) + np.float32(self.offset), PANEL)}

    def write(self, checkpoint: Checkpoint, writer: PackWriter, team: Team) -> None:
        writer.add_tensors(self.tensors(checkpoint, team))


@dataclass(frozen=True)
class TableRecipe:
    """An embedding. `write` keeps the checkpoint's float type."""

    name: str
    source: str
    rows: int
    width: int

    def shapes(self) -> Shapes:
        return {self.source: (self.rows, self.width)}

    def write(self, checkpoint: Checkpoint, writer: PackWriter, _team: Team) -> None:
        table = np.empty((self.rows, self.width), DTYPES[checkpoint.tensors[self.source].dtype])
        for rows in _row_slices(self.rows, self.width):
            table[rows] = checkpoint.floats(self.source, rows)
        _write_alone(writer, {self.name: table})

    def write_int8(self, checkpoint: Checkpoint, writer: PackWriter) -> None:
        """With a scale for each row."""
        table, scales = np.empty((self.rows, self.width), np.int8), np.empty(self.rows, np.float32)
        for rows in _row_slices(self.rows, self.width):
            floats = checkpoint.floats(self.source, rows)
            scales[rows] = np.maximum(np.abs(floats).max(axis=1), 1e-30) / BYTE_LIMIT
            table[rows] = np.rint(floats / scales[rows, None])
        _write_alone(writer, {self.name: table, f"{self.name}.scales": scales})


def _write_alone(writer: PackWriter, tensors: dict[str, NDArray[Any]]) -> None:
    """A table gets a file of its own, since only a few of its rows are ever read."""
    writer.end_shard()
    writer.add_tensors(tensors)
    writer.end_shard()


@dataclass(frozen=True)
class ProjectionRecipe:
    """Linear layers with one input, fused along their outputs. For experts, a stack of such matrices."""

    name: str
    inputs: int
    layers: dict[str, int]  # the checkpoint's name, without ".weight" and with {} for the expert, and its outputs
    has_bias: bool = False
    aligned: bool = False  # whether each layer starts on a panel of its own
    matrices: int = 1
    own_inputs: bool = False  # whether each matrix has an input of its own, and so its own statistics

    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for matrix in range(self.matrices):
            for layer, rows in self._layers(matrix).items():
                shapes[f"{layer}.weight"] = (rows, self.inputs)
                if self.has_bias:
                    shapes[f"{layer}.bias"] = (rows,)
        return shapes

    def new_statistics(self) -> list[InputStatistics]:
        return [InputStatistics(round_up(self.inputs, PANEL)) for _ in range(self.matrices if self.own_inputs else 1)]

    def tensors(
        self,
        checkpoint: Checkpoint,
        team: Team,
        statistics: Sequence[InputStatistics] | None = None,
        weight_format: WeightFormat = INT8,
    ) -> dict[str, NDArray[Any]]:
        """Uses up the statistics."""
        multiple = PANEL if self.aligned else 1
        outputs = sum(round_up(rows, multiple) for rows in self.layers.values())
        quantiser = Quantiser(team, self.name, (outputs, self.inputs), self.matrices, weight_format)
        feeds_back = statistics is not None and self._is_worth_feedback(outputs, weight_format)
        block_multiple = PANEL * team.threads if feeds_back else PANEL  # a task of that rounding is a panel
        for index, seen in enumerate(statistics or self.new_statistics()):
            matrices = [index] if self.own_inputs else range(self.matrices)
            quantiser.prepare(seen.profile(partial(self._column_squares, checkpoint, matrices), feeds_back))
            for matrix in matrices:
                blocks = self._blocks(checkpoint, matrix, block_multiple)
                quantiser.fill(matrix, blocks, self._bias(checkpoint, matrix, multiple))
        return quantiser.tensors(self.own_inputs)

    def write(self, checkpoint: Checkpoint, writer: PackWriter, team: Team) -> None:
        writer.add_tensors(self.tensors(checkpoint, team))

    def _layers(self, matrix: int) -> dict[str, int]:
        return {layer.format(matrix): rows for layer, rows in self.layers.items()}

    def _is_worth_feedback(self, outputs: int, weight_format: WeightFormat) -> bool:
        """int8 gains least by it, so it also goes without in projections that narrow their input."""
        if weight_format == INT8 and outputs < self.inputs:
            return False
        return self.inputs <= weight_format.widest_feedback

    def _bias(self, checkpoint: Checkpoint, matrix: int, multiple: int) -> NDArray[np.float32] | None:
        if not self.has_bias:
            return None
        return np.concatenate([padded(checkpoint.floats(f"{layer}.bias"), multiple) for layer in self._layers(matrix)])

    def _column_squares(self, checkpoint: Checkpoint, matrices: Sequence[int]) -> NDArray[np.float64]:
        """The sum of each input's squared weights.

        Each fused layer is normalised first: the value projection's weights are far smaller than the query's, and
        matter no less.
        """
        squares = np.zeros((len(self.layers), self.inputs))
        for matrix in matrices:
            for total, (layer, outputs) in zip(squares, self._layers(matrix).items(), strict=True):
                for rows in _row_slices(outputs, self.inputs):
                    block = checkpoint.floats(f"{layer}.weight", rows)
                    total += np.einsum("ij,ij->j", block, block)
        return np.asarray((squares / np.maximum(squares.sum(axis=1, keepdims=True), 1e-30)).sum(axis=0))

    def _blocks(self, checkpoint: Checkpoint, matrix: int, multiple: int) -> Iterator[NDArray[np.float32]]:
        """The fused layers' rows in order, in whole panels but for the last block."""
        carried = np.empty((0, self.inputs), np.float32)  # rows that do not fill a panel yet
        for layer, outputs in self._layers(matrix).items():
            for rows in _row_slices(outputs, self.inputs, multiple):
                block = checkpoint.floats(f"{layer}.weight", rows)
                block = padded(block, PANEL, 0) if self.aligned else block
                block = np.concatenate([carried, block]) if len(carried) else block
                whole, carried = np.split(block, [len(block) // PANEL * PANEL])
                if len(whole):
                    yield whole
        if len(carried):
            yield carried


def check_tensors(checkpoint: Checkpoint, recipes: Sequence[Recipe], ignored: Sequence[str]) -> None:
    """Refuses a checkpoint with a tensor that no recipe reads, unless its name ends in one of `ignored`."""
    shapes = {name: shape for recipe in recipes for name, shape in recipe.shapes().items()}
    for name, shape in shapes.items():
        checkpoint.check_shape(name, shape)
    if unknown := sorted(name for name in checkpoint.names - shapes.keys() if not name.endswith(tuple(ignored))):
        label = checkpoint.tensors[unknown[0]].label
        raise ModelError(f"the checkpoint has a tensor that its architecture does not use: {label}")


def write_uncalibrated(
    checkpoint: Checkpoint, recipes: Sequence[Recipe], ignored: Sequence[str], writer: PackWriter, team: Team
) -> None:
    check_tensors(checkpoint, recipes, ignored)
    for recipe in track(recipes, "importing"):
        recipe.write(checkpoint, writer, team)
