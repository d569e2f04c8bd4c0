"""The kernel for int8 weights, which it reads where they lie in the pack."""

from typing import Any, NamedTuple

from npu_forward.kernels.launch.tasks import Band, band_of, pieces_of
from npu_forward.kernels.launch.weights import GROUP, PANEL, STRIPE
from npu_forward.kernels.program.buffers import ceil_div
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.dots import BYTE_OFFSET, HAS_WIDE_REGISTERS, accumulate, tile_of
from npu_forward.kernels.vector.memory import CACHE_LINE, load_rows, load_wide, prefetch, prefetch_to_write, store_rows

# The largest tile of sums that leaves registers for the operands.
_TILE_ROWS, _TILE_COLUMNS = (6, PANEL) if HAS_WIDE_REGISTERS else (4, 16)
_TILE_BYTES = _TILE_COLUMNS * GROUP
_READ_AHEAD = 4096  # bytes
_ROWS_FOR_BANDS = 64


class WideArguments(NamedTuple):
    activations: Pointer  # int8 (rows, inputs)
    panels: Pointer
    column_sums: Pointer
    sums: Pointer  # int32 (rows, outputs)
    inputs: int
    outputs: int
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
def _multiply_tile(tile: Any, at: _Operands) -> None:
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
        tile = accumulate(tile, activations, at.inputs, load_wide(weights, _TILE_BYTES))
        activations += GROUP
        weights += STRIPE
        upcoming += at.pace
    store_rows(at.sums, at.outputs, tile)


@compiled
def _multiply_rows(rows: int, start: Any, at: _Operands) -> None:
    """A tile's height is fixed when it is compiled, so there is one branch for each."""
    if rows == 1:
        _multiply_tile(tile_of(1, start), at)
    elif rows == 2:
        _multiply_tile(tile_of(2, start), at)
    elif rows == 3:
        _multiply_tile(tile_of(3, start), at)
    elif rows == 4 or _TILE_ROWS == 4:
        _multiply_tile(tile_of(4, start), at)
    elif rows == 5:
        _multiply_tile(tile_of(5, start), at)
    else:
        _multiply_tile(tile_of(6, start), at)


@compiled
def _slab_stripes(rows: int, stripes: int) -> int:
    """A few tiles are bound by memory, and share a slab small enough to stay in the first-level cache."""
    if rows > 32 or (rows <= _TILE_ROWS and _TILE_COLUMNS == PANEL):
        return stripes
    return 32 if rows <= 8 else 64


@compiled
def _multiply_band(launch: WideArguments, band: Band) -> None:
    """Memory and arithmetic overlap: a lone tile reads just ahead of itself, and several share the next slab."""
    stripes = launch.inputs // GROUP
    first_column = band.matrix * launch.outputs + band.panel * PANEL
    row_tiles = ceil_div(band.rows, _TILE_ROWS)
    height, taller = divmod(band.rows, row_tiles)  # the first `taller` tiles have one row more
    tiles = row_tiles * (PANEL // _TILE_COLUMNS)
    slab = _slab_stripes(band.rows, stripes)
    pace = ceil_div(STRIPE, tiles)
    for stripe in range(0, stripes, slab):
        weights = launch.panels + first_column * launch.inputs + stripe * STRIPE
        depth = min(slab, stripes - stripe)
        upcoming = weights + (_READ_AHEAD if tiles == 1 else slab * STRIPE)
        for column in range(0, PANEL, _TILE_COLUMNS):
            start = load_wide(launch.column_sums + first_column + column, _TILE_COLUMNS) * -BYTE_OFFSET
            row = band.first_row
            for tile in range(row_tiles):
                at = _Operands(
                    activations=launch.activations + row * launch.inputs + stripe * GROUP,
                    weights=weights + column * GROUP,
                    sums=launch.sums + row * launch.outputs + band.panel * PANEL + column,
                    inputs=launch.inputs,
                    outputs=launch.outputs,
                    stripes=depth,
                    upcoming=upcoming,
                    pace=pace,
                    continues=stripe > 0,
                )
                rows = height + 1 if tile < taller else height
                _multiply_rows(rows, start, at)
                row += rows
                upcoming += pace * depth


@compiled
def multiply(task: int, _scratch: Pointer, groups: Pointer, launch: WideArguments) -> None:
    panels = launch.outputs // PANEL - launch.first_panel
    group, first_piece, end_piece = pieces_of(task, groups, panels, _ROWS_FOR_BANDS)
    for piece in range(first_piece, end_piece):
        _multiply_band(launch, band_of(group, piece, launch.first_panel, panels))
