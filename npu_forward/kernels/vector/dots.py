"""Integer dot products in three forms: AVX-512 VNNI, AVX2, and portable (with `sdot` on Arm).

All forms give the same sums. A tile of sums is a tuple of int32 vectors, one per row, that lives in registers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features

from npu_forward.kernels.program.compiler import primitive
from npu_forward.kernels.vector.memory import row_addresses
from npu_forward.kernels.vector.types import I8, I16, I32, call, constant, shuffle, splat

_configured = numba.config.CPU_FEATURES
_FEATURES = set((get_host_cpu_features() if _configured is None else _configured).split(","))
if {"+avx512vnni", "+avx512bw"} <= _FEATURES:
    FORM = "avx512-vnni"
elif "+avx2" in _FEATURES:
    FORM = "avx2"
else:
    FORM = "portable"

HAS_WIDE_REGISTERS = FORM == "avx512-vnni"  # 32 of 64 bytes, against 16 of 32 bytes or 32 of 16 bytes
# `vpdpbusd` wants one unsigned operand, so that form adds this to every byte it takes from a row.
BYTE_OFFSET = 128 if FORM == "avx512-vnni" else 0
TABLE_ENTRIES = 64

Emitter = Callable[[Any, Any, Any, Any], Any]  # (builder, sums, row's group in every lane, columns) -> sums


def _vnni_raised(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    return call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, unsigned, signed)


def _vnni_bytes(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    unsigned = builder.xor(builder.bitcast(row, sums.type), constant(I32, [0x80808080] * 16))
    return _vnni_raised(builder, sums, builder.bitcast(unsigned, row.type), columns)


def _vnni_words(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    return call(builder, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, row, columns)


def _avx2_words(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, row, columns))


def _avx2_pair_sums(builder: Any, unsigned: Any, signed: Any) -> Any:
    """The sums of neighbouring products, in 16 bits. The caller sees to it that they do not saturate."""
    return call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), unsigned, signed)


def _avx2_raised(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    return _avx2_words(builder, sums, _avx2_pair_sums(builder, unsigned, signed), constant(I16, [1] * 16))


def dot_two_raised(builder: Any, sums: Any, unsigned: list[Any], signed: list[Any]) -> Any:
    """Two groups at once on AVX2, for values so small that four of their products fit 16 bits."""
    first = _avx2_pair_sums(builder, unsigned[0], signed[0])
    second = _avx2_pair_sums(builder, unsigned[1], signed[1])
    return _avx2_words(builder, sums, builder.add(first, second), constant(I16, [1] * 16))


def _avx2_bytes(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    # Moving the row's signs onto the columns keeps a pair within 2 * 127 * 127, so `vpmaddubsw` cannot saturate.
    magnitudes = call(builder, "llvm.abs.v32i8", row.type, row, ir.IntType(1)(0))
    signed = call(builder, "llvm.x86.avx2.psign.b", row.type, columns, row)
    return _avx2_raised(builder, sums, magnitudes, signed)


def _portable(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    wide = ir.VectorType(I32, row.type.count)
    products = builder.mul(builder.sext(row, wide), builder.sext(columns, wide))
    while (count := products.type.count) > sums.type.count:
        products = builder.add(*(shuffle(builder, products, range(odd, count, 2)) for odd in (0, 1)))
    return builder.add(sums, products)


def _out_of_line(builder: Any, name: str, emit: Callable[..., Any], *arguments: Any) -> Any:
    """Calls one shared copy of the code that `emit` writes, whose result has the type of the first argument.

    The narrow kernel repeats an operation hundreds of times. If that is long, LLVM would take minutes over it.
    """
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        body = ir.IRBuilder(function.append_basic_block())
        body.ret(emit(body, *function.args))
    return builder.call(function, arguments)


def _portable_out_of_line(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    return _out_of_line(builder, "portable_dot", _portable, sums, row, columns)


def arm_bytes(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, row, columns)


class _Form(NamedTuple):
    register_bytes: int
    dot_bytes: Emitter
    dot_raised: Emitter  # for a first operand that has been made unsigned, where the form needs that
    dot_words: Emitter


if "+dotprod" in _FEATURES:
    _PORTABLE_FORM = _Form(16, arm_bytes, arm_bytes, _portable)
else:
    _PORTABLE_FORM = _Form(16, _portable, _portable_out_of_line, _portable)
_FORMS = {
    "avx512-vnni": _Form(64, _vnni_bytes, _vnni_raised, _vnni_words),
    "avx2": _Form(32, _avx2_bytes, _avx2_raised, _avx2_words),
    "portable": _PORTABLE_FORM,
}
REGISTER_BYTES, DOT_BYTES, DOT_RAISED, DOT_WORDS = _FORMS[FORM]


def split_registers(builder: Any, vector: Any) -> list[Any]:
    lanes = REGISTER_BYTES * 8 // vector.type.element.width
    return [shuffle(builder, vector, range(at, at + lanes)) for at in range(0, vector.type.count, lanes)]


def join_registers(builder: Any, registers: list[Any]) -> Any:
    while len(registers) > 1:
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [shuffle(builder, low, range(2 * low.type.count), high) for low, high in pairs]
    return registers[0]


@primitive
def tile_of(_typing: Any, rows: Any, start: Any) -> Any:
    """A tile with a constant number of rows, each starting from the vector `start`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, [values[1]] * rows.literal_value)

    return types.UniTuple(start, rows.literal_value)(rows, start), generate


@primitive
def accumulate(_typing: Any, tile: Any, rows: Any, stride: Any, columns: Any) -> Any:
    """tile[r][c] += rows[r * stride :][:g] . columns[c * g :][:g]

    A group g is four int8 or two int16. Bytes must lie in [-127, 127], and count `BYTE_OFFSET` higher in `rows`.
    """
    if rows.dtype != columns.element or columns.lanes * columns.element.bitwidth != tile.dtype.lanes * 32:
        return None
    emit = DOT_BYTES if columns.element.bitwidth == 8 else DOT_WORDS

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        sums, start, step, packed = values
        registers = split_registers(builder, packed)
        for index, address in enumerate(row_addresses(builder, start, step, tile.count)):
            group = builder.load(builder.bitcast(address, I32.as_pointer()), align=1)
            row = builder.bitcast(splat(builder, group, REGISTER_BYTES // 4), registers[0].type)
            pairs = zip(split_registers(builder, builder.extract_value(sums, index)), registers, strict=True)
            updated = [emit(builder, part, row, register) for part, register in pairs]
            sums = builder.insert_value(sums, join_registers(builder, updated), index)
        return sums

    return tile(tile, rows, types.int64, columns), generate


def join_nibbles(builder: Any, low: Any, high: Any) -> Any:
    """A register of bytes with the low nibbles of `low` and the high nibbles of `high`."""
    mask = constant(I8, [15] * REGISTER_BYTES)
    if FORM != "avx512-vnni":
        return builder.or_(builder.and_(low, mask), builder.and_(high, builder.not_(mask)))
    words = ir.VectorType(I32, 16)  # LLVM would make two instructions of the line above
    operands = [builder.bitcast(register, words) for register in (high, low, mask)]
    second_where_third_else_first = I32(0xD8)
    joined = call(builder, "llvm.x86.avx512.pternlog.d.512", words, *operands, second_where_third_else_first)
    return builder.bitcast(joined, low.type)


def _look_up_sixteen(builder: Any, entries: Any, indices: Any) -> Any:
    if FORM != "portable":
        name = "llvm.x86.avx2.pshuf.b" if FORM == "avx2" else "llvm.x86.avx512.pshuf.b.512"
        repeated = shuffle(builder, entries, [lane % 16 for lane in range(REGISTER_BYTES)])
        return call(builder, name, indices.type, repeated, indices)
    found = constant(I8, [0] * 16)
    for lane in map(I32, range(16)):  # LLVM recognises this as its target's byte shuffle
        entry = builder.extract_element(entries, builder.extract_element(indices, lane))
        found = builder.insert_element(found, entry, lane)
    return found


def look_up_register(builder: Any, table: Any, codes: Any, bits: int) -> Any:
    """table[code] for a register of byte codes, of which only the lowest `bits` count.

    The table has `TABLE_ENTRIES` bytes, and repeats itself after 2 ** bits of them.
    """
    if FORM == "avx512-vnni" and "+avx512vbmi" in _FEATURES:
        return call(builder, "llvm.x86.avx512.permvar.qi.512", codes.type, table, codes)
    emit = functools.partial(_look_up_by_sixteens, bits=bits)
    if FORM == "portable":
        return _out_of_line(builder, f"look_up_{bits}_bits", emit, codes, table)
    return emit(builder, codes, table)


def _look_up_by_sixteens(builder: Any, codes: Any, table: Any, bits: int) -> Any:
    def masked(mask: int) -> Any:
        return builder.and_(codes, constant(I8, [mask] * REGISTER_BYTES))

    sixteens = [shuffle(builder, table, range(first, first + 16)) for first in range(0, 2**bits, 16)]
    candidates = [_look_up_sixteen(builder, entries, masked(15)) for entries in sixteens]
    for bit in range(4, bits):  # each higher bit halves the candidates
        is_set = builder.icmp_unsigned("!=", masked(1 << bit), ir.Constant(codes.type, None))
        pairs = zip(candidates[::2], candidates[1::2], strict=True)
        candidates = [builder.select(is_set, if_set, if_clear) for if_clear, if_set in pairs]
    return candidates[0]
