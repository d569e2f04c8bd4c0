"""One tile of the narrow kernel: a few rows of sums that stay in registers while a slab of weights goes by.

This is written for LLVM directly. There is a copy of the loop for each height, and Numba is slow to compile those.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from npu_forward.kernels.launch.blocks import accumulate_block, packed_source, widened_source
from npu_forward.kernels.launch.patterns import BLOCK, Scheme
from npu_forward.kernels.program.compiler import Pointer, primitive
from npu_forward.kernels.vector.dots import join_registers, split_registers
from npu_forward.kernels.vector.memory import CACHE_LINE, emit_prefetch, row_addresses
from npu_forward.kernels.vector.types import I64, splat

_SUMS_IN_A_LINE = CACHE_LINE // 4


class Operands(NamedTuple):
    """What a tile needs for one slab, from its first row and column on."""

    activations: Pointer
    inputs: int
    weights: Pointer
    block_bytes: int  # of `weights`
    blocks: int
    sums: Pointer
    outputs: int
    continues: bool  # whether `sums` holds the sums of earlier slabs
    row_terms: Pointer
    column_terms: Any  # a vector, which sets the tile's width
    upcoming: Pointer  # codes to fetch meanwhile
    pace: int  # bytes of them per block
    tables: Any  # of levels, or None for widened weights
    scheme: Any


def _start(builder: Any, at: Operands, sums: list[Any]) -> list[Any]:
    """A variable for each row's sums, which begins with the terms taken off. `sums` are the rows' addresses."""
    variables = []
    for row in range(len(sums)):
        row_term = splat(builder, builder.load(builder.gep(at.row_terms, [I64(row)])), at.column_terms.type.count)
        terms = builder.add(row_term, at.column_terms)
        variables.append(cgutils.alloca_once(builder, terms.type))
        builder.store(builder.sub(ir.Constant(terms.type, None), terms), variables[-1])
    with builder.if_else(at.continues) as (continuing, beginning):
        with continuing:
            for variable, address in zip(variables, sums, strict=True):
                earlier = builder.load(builder.bitcast(address, variable.type), align=1)
                builder.store(builder.add(builder.load(variable), earlier), variable)
        with beginning:
            for address in sums:
                for column in range(0, at.column_terms.type.count, _SUMS_IN_A_LINE):
                    emit_prefetch(builder, builder.gep(address, [I64(column)]), for_writing=True)
    return variables


def _emit_tile(builder: Any, at: Operands, height: int, scheme: Scheme) -> None:
    """`at` holds LLVM's values."""
    columns = at.column_terms.type.count
    sums = row_addresses(builder, at.sums, at.outputs, height)
    variables = _start(builder, at, sums)
    with cgutils.for_range(builder, at.blocks) as block:
        upcoming = builder.gep(at.upcoming, [builder.mul(block.index, at.pace)])
        with cgutils.for_range_slice(builder, I64(0), at.pace, I64(CACHE_LINE)) as (line, _):
            emit_prefetch(builder, builder.gep(upcoming, [line]), for_writing=False)
        weights = builder.gep(at.weights, [builder.mul(block.index, at.block_bytes)])
        if at.tables is None:
            source = widened_source(builder, weights, columns)
        else:
            source = packed_source(builder, weights, at.tables, scheme.bits, columns)
        activations = builder.gep(at.activations, [builder.mul(block.index, I64(BLOCK))])
        tile = [split_registers(builder, builder.load(variable)) for variable in variables]
        accumulate_block(builder, tile, row_addresses(builder, activations, at.inputs, height), source, scheme)
        for variable, registers in zip(variables, tile, strict=True):
            builder.store(join_registers(builder, registers), variable)
    for variable, address in zip(variables, sums, strict=True):
        builder.store(builder.load(variable), builder.bitcast(address, variable.type), align=1)


@primitive
def multiply_tile(_typing: Any, rows: Any, fewest: Any, most: Any, operands: Any) -> Any:
    """Adds one slab's products to `rows` rows of sums. That is from the constant `fewest` to the constant `most`."""
    operand_types = Operands(*operands.types)

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        at = Operands(*cgutils.unpack_tuple(builder, values[3]))
        if operand_types.tables == types.none:
            at = at._replace(tables=None)
        for height in range(fewest.literal_value, most.literal_value + 1):
            with builder.if_then(builder.icmp_signed("==", values[0], I64(height))):
                _emit_tile(builder, at, height, operand_types.scheme.value)

    return types.void(types.int64, fewest, most, operands), generate
