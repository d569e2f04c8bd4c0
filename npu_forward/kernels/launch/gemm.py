"""The launch on CPU cores. Its unit of work is one panel of weights against a band of rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.launch.weights import GROUP, PANEL, Weights
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.program.steps import Step, count
from npu_forward.kernels.vector.dots import BYTE_OFFSET, HAS_WIDE_REGISTERS, accumulate, look_up, tile_of
from npu_forward.kernels.vector.memory import (
    CACHE_LINE,
    load,
    load_rows,
    load_wide,
    prefetch,
    prefetch_to_write,
    store_rows,
)

# The largest tile of sums that leaves registers for the operands.
_TILE_ROWS, _TILE_COLUMNS = (6, PANEL) if HAS_WIDE_REGISTERS else (4, 16)
_TILE_BYTES = _TILE_COLUMNS * GROUP
_STRIPE = PANEL * GROUP  # bytes of a panel for one group of inputs
_READ_AHEAD = 4096
_ROWS_FOR_BANDS = 64
_ROWS_OF_TWO_BANDS = 192


class RowGroups:
    """Which rows of a launch meet which matrix. Python or an earlier step fills it in for each pass."""

    def __init__(self, capacity: int = 1) -> None:
        self.count = count()
        self.table = np.zeros((capacity, 3), np.int64)  # matrix, first row, rows

    def set_rows(self, rows: int) -> None:
        """All rows against the first matrix."""
        self.count[0] = rows > 0
        self.table[0, 2] = rows


class _Arguments(NamedTuple):
    activations: Pointer  # int8 (rows, inputs)
    panels: Pointer
    column_sums: Pointer
    sums: Pointer  # int32 (rows, outputs)
    inputs: int
    outputs: int
    stripes: int  # of a panel
    first_panel: int  # the earlier ones are left out


class _Operands(NamedTuple):
    """What one tile of sums needs, from its first row and column on."""

    activations: Pointer
    weights: Pointer
    sums: Pointer
    inputs: int
    outputs: int
    stripes: int
    upcoming: Pointer  # weights to fetch meanwhile
    pace: int  # bytes of them per stripe
    continues: bool  # whether `sums` holds the sums of earlier stripes


@compiled
def _multiply_tile(tile: Any, at: _Operands, levels: Pointer) -> None:
    activations, weights, upcoming = at.activations, at.weights, at.upcoming
    if at.continues:
        tile = load_rows(at.sums, at.outputs, tile)
    else:
        for row in range(len(tile)):
            for column in range(0, _TILE_COLUMNS, CACHE_LINE // 4):
                prefetch_to_write(at.sums + row * at.outputs + column)
    for _ in range(at.stripes):
        prefetch(upcoming)
        if at.pace > CACHE_LINE:
            prefetch(upcoming + CACHE_LINE)
            if at.pace > 2 * CACHE_LINE:
                prefetch(upcoming + 2 * CACHE_LINE)
                prefetch(upcoming + 3 * CACHE_LINE)
        stripe = load_wide(weights, _TILE_BYTES)
        if levels is None:
            tile = accumulate(tile, activations, at.inputs, stripe)
            activations += GROUP
        else:
            tile = accumulate(tile, activations, at.inputs, look_up(load(levels), stripe & 15))
            tile = accumulate(tile, activations + GROUP, at.inputs, look_up(load(levels), stripe >> 4))
            activations += 2 * GROUP
        weights += _STRIPE
        upcoming += at.pace
    store_rows(at.sums, at.outputs, tile)


@compiled
def _multiply_rows(rows: int, start: Any, at: _Operands, levels: Pointer) -> None:
    """A tile's height is fixed when it is compiled, so there is one branch for each."""
    if rows == 1:
        _multiply_tile(tile_of(1, start), at, levels)
    elif rows == 2:
        _multiply_tile(tile_of(2, start), at, levels)
    elif rows == 3:
        _multiply_tile(tile_of(3, start), at, levels)
    elif rows == 4 or _TILE_ROWS == 4:
        _multiply_tile(tile_of(4, start), at, levels)
    elif rows == 5:
        _multiply_tile(tile_of(5, start), at, levels)
    else:
        _multiply_tile(tile_of(6, start), at, levels)


@compiled
def _slab_stripes(rows: int, stripes: int) -> int:
    """A few tiles are bound by memory, and share a slab small enough to stay in the first-level cache."""
    if rows > 32 or (rows <= _TILE_ROWS and _TILE_COLUMNS == PANEL):
        return stripes
    return 32 if rows <= 8 else 64


@compiled
def _multiply_panel(launch: _Arguments, levels: Pointer, matrix: int, panel: int, first_row: int, end_row: int) -> None:
    """Memory and arithmetic overlap: a lone tile reads just ahead of itself, and several share the next slab."""
    inputs, outputs, stripes = launch.inputs, launch.outputs, launch.stripes
    first_column = matrix * outputs + panel * PANEL
    row_tiles = -(-(end_row - first_row) // _TILE_ROWS)
    height, taller = divmod(end_row - first_row, row_tiles)  # the first `taller` tiles have one row more
    tiles = row_tiles * (PANEL // _TILE_COLUMNS)
    slab = _slab_stripes(end_row - first_row, stripes) if levels is None else stripes  # int4 is bound by arithmetic
    pace = -(-_STRIPE // tiles)
    for stripe in range(0, stripes, slab):
        weights = launch.panels + first_column * GROUP * stripes + stripe * _STRIPE
        slab_inputs = launch.activations + stripe * GROUP
        depth = min(slab, stripes - stripe)
        upcoming = weights + (_READ_AHEAD if tiles == 1 else slab * _STRIPE)
        for column in range(0, PANEL, _TILE_COLUMNS):
            start = load_wide(launch.column_sums + first_column + column, _TILE_COLUMNS) * -BYTE_OFFSET
            for tile in range(row_tiles):
                row = first_row + tile * height + min(tile, taller)
                rows, columns = slab_inputs + row * inputs, weights + column * GROUP
                sums = launch.sums + row * outputs + panel * PANEL + column
                at = _Operands(rows, columns, sums, inputs, outputs, depth, upcoming, pace, stripe > 0)
                _multiply_rows(height + (tile < taller), start, at, levels)
                upcoming += pace * depth


@compiled
def multiply(task: int, _scratch: Pointer, groups: Pointer, launch: _Arguments, levels: Pointer) -> None:
    """A group has two tasks for each panel. Many rows are cut into bands, and the tasks go through band by band.

    A thread then multiplies the rows that its host steps wrote and will read, and they stay in its own cache.
    """
    panels = launch.outputs // PANEL - launch.first_panel
    group, task = divmod(task, 2 * panels)
    matrix, first_row, rows = groups[3 * group], groups[3 * group + 1], groups[3 * group + 2]
    bands = 1 if rows < _ROWS_FOR_BANDS else 2 * max(rows // _ROWS_OF_TWO_BANDS, 1)
    for piece in range(task * bands // 2, (task + 1) * bands // 2):
        band, panel = divmod(piece, panels)
        top, bottom = first_row + rows * band // bands, first_row + rows * (band + 1) // bands
        _multiply_panel(launch, levels, matrix, launch.first_panel + panel, top, bottom)


class Launch(Step):
    """A projection's step in a program. The CPU walks through it; for a device, the walk stops around it."""

    def __init__(
        self,
        weights: Weights,
        activations: NDArray[np.int8],
        sums: NDArray[np.int32],
        groups: RowGroups,
        first_output: int = 0,
    ) -> None:
        """The columns of `sums` before `first_output`, a multiple of `PANEL`, are left for a device to fill."""
        if (activations.shape[1], sums.shape[1]) != (weights.inputs, weights.outputs):
            raise ValueError(f"buffers do not have the shape of {weights.name}")
        self.weights, self.activations, self.sums, self.groups = weights, activations, sums, groups
        sizes = weights.inputs, weights.outputs, weights.panels.shape[2], first_output // PANEL
        super().__init__(
            multiply,
            groups.table,
            _Arguments(activations, weights.panels, weights.column_sums, sums, *sizes),
            weights.levels,
            over=groups.count,
            times=2 * (weights.outputs - first_output) // PANEL,
            streams=weights.panels[0, first_output // PANEL :] if len(weights.panels) == 1 else None,
        )
