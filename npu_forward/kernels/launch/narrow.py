"""The kernel for weights of 4, 5 and 6 bits.

A few rows are bound by memory, so their one tile widens the codes in registers as it reads them. For more rows, a slab
of weights is widened once into the thread's cache, and every tile reads it there. Only those use pairs.
"""

from typing import Any, NamedTuple

import numpy as np

from npu_forward.kernels.launch.blocks import add_row_terms, integer_sum, integer_zeros, widen_block
from npu_forward.kernels.launch.patterns import BLOCK, BLOCK_GROUPS, Scheme, plain_pattern, weight_offset
from npu_forward.kernels.launch.tasks import Band, band_of, pieces_of
from npu_forward.kernels.launch.tiles import Operands, multiply_tile
from npu_forward.kernels.launch.weights import GROUP, PANEL, STRIPE, Weights, stripe_count
from npu_forward.kernels.program.buffers import ceil_div
from npu_forward.kernels.program.compiler import Constant, Pointer, compiled, inlined
from npu_forward.kernels.vector.dots import HAS_WIDE_REGISTERS, TABLE_ENTRIES
from npu_forward.kernels.vector.memory import load_wide, pointer_to

# The largest tile of sums that leaves registers for the operands of a pair.
_TILE_ROWS, _TILE_COLUMNS = (8, 32) if HAS_WIDE_REGISTERS else (4, 16)
_COLUMN_TILES = PANEL // _TILE_COLUMNS
_FLAT_TILE_ROWS = 4 if HAS_WIDE_REGISTERS else 0  # a tile this low has registers for a whole panel
_FEWEST_PACKED_ROWS = _FLAT_TILE_ROWS + 1
_FEWEST_WIDENED_ROWS = _TILE_ROWS // 2  # since several tiles share the rows evenly
_WIDENED_BLOCK_BYTES = BLOCK * _TILE_COLUMNS
_WIDENED_SLAB = 16  # blocks
_PACKED_SLAB = 4  # blocks. The tiles of a panel take turns on it while it is in the first-level cache.
_READ_AHEAD = 4096  # bytes
_ROWS_FOR_BANDS = 128  # each band widens the weights again
_LONGEST_RUN = 4  # panels that share one working out of their row terms
_FEWEST_RUNS = 12  # in a band, so that many threads still find work


class NarrowArguments(NamedTuple):
    activations: Pointer  # int8 (rows, inputs)
    panels: Pointer
    sums: Pointer  # int32 (rows, outputs)
    inputs: int
    outputs: int
    first_panel: int  # the earlier ones are left out
    block_bytes: int  # of a panel's codes
    tables: Pointer  # int8 (2, TABLE_ENTRIES): the levels, and the levels raised by `offset`
    offset: int
    few_rows: Any  # the `Scheme` for packed weights, as a constant
    many_rows: Any  # the one for widened weights


def arguments_for(
    weights: Weights, activations: Pointer, sums: Pointer, first_panel: int, pattern: str
) -> NarrowArguments:
    """`pattern` is the one for many rows."""
    offset = weight_offset(weights.format)
    levels = np.resize(np.array(weights.format.levels), TABLE_ENTRIES)  # repeated, so a code's junk bits do no harm
    return NarrowArguments(
        activations,
        weights.panels,
        sums,
        weights.inputs,
        weights.outputs,
        first_panel,
        block_bytes=stripe_count(BLOCK, weights.bits) * STRIPE,
        tables=np.stack([levels, levels + offset]).astype(np.int8),
        offset=offset,
        few_rows=Constant(Scheme(weights.bits, plain_pattern(weights.format))),
        many_rows=Constant(Scheme(weights.bits, pattern)),
    )


@compiled
def _write_row_terms(launch: NarrowArguments, band: Band, scheme: Any, row_terms: Pointer) -> None:
    """One for each row of the band, followed by as many zeros."""
    for row in range(band.rows):
        activations = launch.activations + (band.first_row + row) * launch.inputs
        terms = integer_zeros(BLOCK_GROUPS)
        for first_input in range(0, launch.inputs, BLOCK):
            terms = add_row_terms(terms, activations + first_input, launch.offset, scheme)
        row_terms[row] = integer_sum(terms)
        row_terms[band.rows + row] = 0


@compiled
def _tables(launch: NarrowArguments) -> Any:
    return load_wide(launch.tables, TABLE_ENTRIES), load_wide(launch.tables + TABLE_ENTRIES, TABLE_ENTRIES)


@compiled
def _codes_of(launch: NarrowArguments, matrix: int, panel: int) -> Pointer:
    panel_bytes = launch.inputs // BLOCK * launch.block_bytes
    return launch.panels + (matrix * (launch.outputs // PANEL) + panel) * panel_bytes


@inlined
def _multiply_flat(launch: NarrowArguments, band: Band, row_terms: Pointer) -> None:
    """One tile takes the whole panel, and reads just ahead of itself."""
    codes, zeros = _codes_of(launch, band.matrix, band.panel), integer_zeros(PANEL)
    at = Operands(
        activations=launch.activations + band.first_row * launch.inputs,
        inputs=launch.inputs,
        weights=codes,
        block_bytes=launch.block_bytes,
        blocks=launch.inputs // BLOCK,
        sums=launch.sums + band.first_row * launch.outputs + band.panel * PANEL,
        outputs=launch.outputs,
        row_terms=row_terms,
        column_terms=zeros,
        continues=False,
        upcoming=codes + _READ_AHEAD,
        pace=launch.block_bytes,
        tables=_tables(launch),
        scheme=launch.few_rows,
    )
    multiply_tile(band.rows, 1, _FLAT_TILE_ROWS, at)


@inlined
def _multiply_packed(launch: NarrowArguments, band: Band, row_terms: Pointer) -> None:
    """One tile takes all the rows. The panel's tiles share the fetching of the next slab."""
    blocks, zeros = launch.inputs // BLOCK, integer_zeros(_TILE_COLUMNS)
    pace = launch.block_bytes // _COLUMN_TILES
    for turn in range(ceil_div(blocks, _PACKED_SLAB) * _COLUMN_TILES):  # as two loops, LLVM would copy the tiles
        slab, tile = divmod(turn, _COLUMN_TILES)
        first_block, column = slab * _PACKED_SLAB, tile * _TILE_COLUMNS
        depth = min(_PACKED_SLAB, blocks - first_block)
        codes = _codes_of(launch, band.matrix, band.panel) + first_block * launch.block_bytes
        at = Operands(
            activations=launch.activations + band.first_row * launch.inputs + first_block * BLOCK,
            inputs=launch.inputs,
            weights=codes + column * GROUP,
            block_bytes=launch.block_bytes,
            blocks=depth,
            sums=launch.sums + band.first_row * launch.outputs + band.panel * PANEL + column,
            outputs=launch.outputs,
            row_terms=row_terms if slab == 0 else row_terms + band.rows,
            column_terms=zeros,
            continues=slab > 0,
            upcoming=codes + _PACKED_SLAB * launch.block_bytes + tile * pace * depth,
            pace=pace,
            tables=_tables(launch),
            scheme=launch.few_rows,
        )
        multiply_tile(band.rows, _FEWEST_PACKED_ROWS, _TILE_ROWS, at)


@compiled
def _widen(launch: NarrowArguments, codes: Pointer, blocks: int, widened: Pointer) -> Any:
    """Widens a slab for the columns of one tile, and returns their terms."""
    terms, tables = integer_zeros(_TILE_COLUMNS), _tables(launch)
    for block in range(blocks):
        target = widened + block * _WIDENED_BLOCK_BYTES
        terms = widen_block(terms, codes + block * launch.block_bytes, target, tables, launch.many_rows)
    return terms


@inlined
def _multiply_widened(launch: NarrowArguments, band: Band, panel: int, row_terms: Pointer, widened: Pointer) -> None:
    """All tiles of the panel share the fetching of the next slab."""
    blocks, row_tiles = launch.inputs // BLOCK, ceil_div(band.rows, _TILE_ROWS)
    slab = ceil_div(blocks, ceil_div(blocks, _WIDENED_SLAB))
    height, taller = divmod(band.rows, row_tiles)  # the first `taller` tiles have one row more
    pace = ceil_div(launch.block_bytes, row_tiles * _COLUMN_TILES)
    for first_block in range(0, blocks, slab):
        depth = min(slab, blocks - first_block)
        codes = _codes_of(launch, band.matrix, panel) + first_block * launch.block_bytes
        upcoming = codes + depth * launch.block_bytes
        slab_row_terms = row_terms if first_block == 0 else row_terms + band.rows
        for column in range(0, PANEL, _TILE_COLUMNS):
            column_terms = _widen(launch, codes + column * GROUP, depth, widened)
            row = band.first_row
            for tile in range(row_tiles):
                at = Operands(
                    activations=launch.activations + row * launch.inputs + first_block * BLOCK,
                    inputs=launch.inputs,
                    weights=widened,
                    block_bytes=_WIDENED_BLOCK_BYTES,
                    blocks=depth,
                    sums=launch.sums + row * launch.outputs + panel * PANEL + column,
                    outputs=launch.outputs,
                    row_terms=slab_row_terms + (row - band.first_row),
                    column_terms=column_terms,
                    continues=first_block > 0,
                    upcoming=upcoming,
                    pace=pace,
                    tables=None,
                    scheme=launch.many_rows,
                )
                rows = height + 1 if tile < taller else height
                multiply_tile(rows, _FEWEST_WIDENED_ROWS, _TILE_ROWS, at)
                row += rows
                upcoming += pace * depth


@compiled
def multiply_narrow(task: int, scratch: Pointer, groups: Pointer, launch: NarrowArguments) -> None:
    """Many rows go in runs of panels: the piece with a run's first panel does all of it, and the others nothing."""
    widened = pointer_to(np.int8, scratch)
    row_terms = pointer_to(np.int32, widened + _WIDENED_SLAB * _WIDENED_BLOCK_BYTES)
    end_panel = launch.outputs // PANEL
    panels = end_panel - launch.first_panel
    run = min(max(panels // _FEWEST_RUNS, 1), _LONGEST_RUN)
    group, first_piece, end_piece = pieces_of(task, groups, panels, _ROWS_FOR_BANDS)
    for piece in range(first_piece, end_piece):
        band = band_of(group, piece, launch.first_panel, panels)
        if band.rows <= _TILE_ROWS:
            _write_row_terms(launch, band, launch.few_rows, row_terms)
            if band.rows <= _FLAT_TILE_ROWS:
                _multiply_flat(launch, band, row_terms)
            else:
                _multiply_packed(launch, band, row_terms)
        elif (band.panel - launch.first_panel) % run == 0:
            _write_row_terms(launch, band, launch.many_rows, row_terms)
            for panel in range(band.panel, min(band.panel + run, end_panel)):
                _multiply_widened(launch, band, panel, row_terms, widened)
