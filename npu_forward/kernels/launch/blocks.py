"""The narrow kernel's code for one block of inputs, unrolled by its scheme's pattern.

Weights come from one of two places. Packed ones are the pack's own stripes of codes. Widened ones are bytes in a
thread's scratch memory, (group, column, GROUP), already raised wherever the pattern wants them unsigned.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types

from npu_forward.kernels.launch.patterns import BLOCK, PAIR, SIGNED, TWO, Scheme
from npu_forward.kernels.launch.weights import GROUP, NIBBLE, PACKED_GROUPS, STRIPE, high_bits_place, low_bits_place
from npu_forward.kernels.program.compiler import primitive
from npu_forward.kernels.vector.dots import (
    DOT_BYTES,
    DOT_RAISED,
    REGISTER_BYTES,
    dot_two_raised,
    join_nibbles,
    join_registers,
    look_up_register,
    split_registers,
)
from npu_forward.kernels.vector.types import I8, I16, I32, I64, VectorType, call, constant, shuffle, splat

_BYTES = ir.VectorType(I8, REGISTER_BYTES)
_HALF_WORDS = ir.VectorType(I16, REGISTER_BYTES // 2)

Registers = list[Any]  # one group's weights, or one row's sums, for the columns of a tile
WeightSource = Callable[[int, bool], Registers]  # (group of the block, whether raised)


def _register_at(builder: Any, start: Any, offset: int) -> Any:
    return builder.bitcast(builder.gep(start, [I64(offset)]), _BYTES.as_pointer())


def _load_register(builder: Any, start: Any, offset: int) -> Any:
    return builder.load(_register_at(builder, start, offset), align=1)


def _move_bits(builder: Any, register: Any, source: int, target: int) -> Any:
    """Shifts every byte so that its bit `source` becomes bit `target`. Bits of its neighbour come in at one end."""
    shift = builder.lshr if source >= target else builder.shl
    distance = constant(I16, [abs(source - target)] * _HALF_WORDS.count)
    return builder.bitcast(shift(builder.bitcast(register, _HALF_WORDS), distance), _BYTES)


def _codes(builder: Any, stripes: Any, bits: int, group: int, offset: int) -> Any:
    """A register of one group's codes, from `offset` bytes into its stripes. The bits above each code are junk."""
    earlier_eights, group = divmod(group, PACKED_GROUPS)
    offset += earlier_eights * bits * STRIPE
    stripe, shift = low_bits_place(group)
    low = _move_bits(builder, _load_register(builder, stripes, offset + stripe * STRIPE), shift, 0)
    if bits == NIBBLE:
        return low
    stripe, shift = high_bits_place(group, bits)
    high = _move_bits(builder, _load_register(builder, stripes, offset + stripe * STRIPE), shift, NIBBLE)
    return join_nibbles(builder, low, high)


def packed_source(builder: Any, stripes: Any, tables: Any, bits: int, columns: int) -> WeightSource:
    """`tables` is a pair of vectors: the levels, and the raised levels."""

    def weights(group: int, is_raised: bool) -> Registers:
        table = builder.extract_value(tables, int(is_raised))
        offsets = range(0, columns * GROUP, REGISTER_BYTES)
        return [look_up_register(builder, table, _codes(builder, stripes, bits, group, at), bits) for at in offsets]

    return weights


def widened_source(builder: Any, widened: Any, columns: int) -> WeightSource:
    def weights(group: int, _is_raised: bool) -> Registers:
        size = columns * GROUP
        return [_load_register(builder, widened, group * size + at) for at in range(0, size, REGISTER_BYTES)]

    return weights


def _moves_with_weights(scheme: Scheme, source: WeightSource) -> Iterator[tuple[str, range, list[Registers]]]:
    """All weights are raised, but for the first group of a pair, which goes into the signed operand."""
    for letter, groups in scheme.moves():
        signed_group = groups[0] if letter == PAIR else None
        yield letter, groups, [source(group, group != signed_group) for group in groups]


def _broadcast_group(builder: Any, row: Any, group: int) -> Any:
    address = builder.bitcast(builder.gep(row, [I64(group * GROUP)]), I32.as_pointer())
    return builder.bitcast(splat(builder, builder.load(address, align=1), REGISTER_BYTES // GROUP), _BYTES)


def _dot(builder: Any, letter: str, sums: Any, inputs: list[Any], weights: list[Any]) -> Any:
    """One move of a pattern, on one register of sums. `inputs` and `weights` have a register for each group."""
    if letter == PAIR:
        return DOT_RAISED(builder, sums, builder.add(inputs[0], weights[1]), builder.add(inputs[1], weights[0]))
    if letter == TWO:
        return dot_two_raised(builder, sums, weights, inputs)
    if letter == SIGNED:
        return DOT_BYTES(builder, sums, inputs[0], weights[0])
    return DOT_RAISED(builder, sums, weights[0], inputs[0])


def accumulate_block(
    builder: Any, tile: list[Registers], rows: list[Any], source: WeightSource, scheme: Scheme
) -> None:
    """Adds a block's products to the registers of a tile, terms and all. `rows` are the addresses of its inputs."""
    for letter, groups, group_weights in _moves_with_weights(scheme, source):
        for address, sums in zip(rows, tile, strict=True):
            inputs = [_broadcast_group(builder, address, group) for group in groups]
            for index, weights in enumerate(zip(*group_weights, strict=True)):
                sums[index] = _dot(builder, letter, sums[index], inputs, list(weights))


@primitive
def widen_block(_typing: Any, terms: Any, stripes: Any, widened: Any, tables: Any, scheme: Any) -> Any:
    """Widens a block's weights for as many columns as `terms` has lanes, and adds its column terms to those."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        earlier_terms, first_stripe, target, table_pair, _ = values
        source = packed_source(builder, first_stripe, table_pair, scheme.value.bits, terms.lanes)
        sums = split_registers(builder, earlier_terms)
        for letter, groups, group_weights in _moves_with_weights(scheme.value, source):
            for group, registers in zip(groups, group_weights, strict=True):
                for index, register in enumerate(registers):
                    offset = group * terms.lanes * GROUP + index * REGISTER_BYTES
                    builder.store(register, _register_at(builder, target, offset), align=1)
            if letter == PAIR:
                for index, (signed, raised) in enumerate(zip(*group_weights, strict=True)):
                    sums[index] = DOT_RAISED(builder, sums[index], raised, signed)
        return join_registers(builder, sums)

    return terms(terms, stripes, widened, tables, scheme), generate


@primitive
def add_row_terms(_typing: Any, terms: Any, row: Any, offset: Any, scheme: Any) -> Any:
    """Adds a block's row term to `terms`, spread over its 16 lanes. It is what the pattern gives for weights of zero.

    That is (xa + offset) . xb for a pair, and offset . x for any other group.
    """

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        earlier_terms, address, offset_value, _ = values
        inputs = builder.load(builder.bitcast(address, ir.VectorType(I8, BLOCK).as_pointer()), align=1)
        partners, counts = [], []  # for each input: the lane that its factor has besides the offset, and a mask
        zero_lane = BLOCK
        for letter, groups in scheme.value.moves():
            if letter == PAIR:
                first_inputs = range(groups[0] * GROUP, groups[1] * GROUP)
                partners += [zero_lane] * GROUP + list(first_inputs)
                counts += [0] * GROUP + [-1] * GROUP
            else:
                partners += [zero_lane] * GROUP * len(groups)
                counts += [-1] * GROUP * len(groups)
        offsets = builder.and_(splat(builder, builder.trunc(offset_value, I8), BLOCK), constant(I8, counts))
        factors = builder.add(shuffle(builder, inputs, partners, ir.Constant(inputs.type, None)), offsets)
        parts = (split_registers(builder, vector) for vector in (earlier_terms, factors, inputs))
        return join_registers(builder, [DOT_RAISED(builder, *registers) for registers in zip(*parts, strict=True)])

    return terms(terms, row, types.int64, scheme), generate


@primitive
def integer_zeros(_typing: Any, lanes: Any) -> Any:
    """A constant number of int32 lanes."""

    def generate(_context: Any, _builder: Any, _signature: Any, _values: Any) -> Any:
        return constant(I32, [0] * lanes.literal_value)

    return VectorType(types.int32, lanes.literal_value)(lanes), generate


@primitive
def integer_sum(_typing: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return call(builder, f"llvm.vector.reduce.add.v{vector.lanes}i32", I32, values[0])

    return types.int32(vector), generate
