"""Integer dot products in three forms: AVX-512 VNNI, AVX2, and portable (with `sdot` on Arm).

All forms give the same sums. A tile of sums is a tuple of int32 vectors, one per row, that lives in registers.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features

from npu_forward.kernels.program.compiler import primitive
from npu_forward.kernels.vector.memory import row_addresses
from npu_forward.kernels.vector.types import I8, I16, I32, VectorType, call, constant, shuffle, splat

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

Emitter = Callable[[Any, Any, Any, Any], Any]  # (builder, sums, row's group in every lane, columns) -> sums


def _vnni_bytes(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    unsigned = builder.xor(builder.bitcast(row, sums.type), constant(I32, [0x80808080] * 16))
    unsigned = builder.bitcast(unsigned, row.type)
    return call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, unsigned, columns)


def _vnni_words(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    return call(builder, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, row, columns)


def _avx2_words(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, row, columns))


def _avx2_bytes(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    # Moving the row's signs onto the columns keeps a pair within 2 * 127 * 127, so `vpmaddubsw` cannot saturate.
    magnitudes = call(builder, "llvm.abs.v32i8", row.type, row, ir.IntType(1)(0))
    signed = call(builder, "llvm.x86.avx2.psign.b", row.type, columns, row)
    pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), magnitudes, signed)
    return _avx2_words(builder, sums, pairs, constant(I16, [1] * 16))


def _portable(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    wide = ir.VectorType(I32, row.type.count)
    products = builder.mul(builder.sext(row, wide), builder.sext(columns, wide))
    while (count := products.type.count) > sums.type.count:
        products = builder.add(*(shuffle(builder, products, range(odd, count, 2)) for odd in (0, 1)))
    return builder.add(sums, products)


def arm_bytes(builder: Any, sums: Any, row: Any, columns: Any) -> Any:
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, row, columns)


_FORMS: dict[str, tuple[int, Emitter, Emitter]] = {
    "avx512-vnni": (64, _vnni_bytes, _vnni_words),
    "avx2": (32, _avx2_bytes, _avx2_words),
    "portable": (16, arm_bytes if "+dotprod" in _FEATURES else _portable, _portable),
}
_REGISTER_BYTES, _DOT_BYTES, DOT_WORDS = _FORMS[FORM]


def split_registers(builder: Any, vector: Any) -> list[Any]:
    lanes = _REGISTER_BYTES * 8 // vector.type.element.width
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
    emit = _DOT_BYTES if columns.element.bitwidth == 8 else DOT_WORDS

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        sums, start, step, packed = values
        registers = split_registers(builder, packed)
        for index, address in enumerate(row_addresses(builder, start, step, tile.count)):
            group = builder.load(builder.bitcast(address, I32.as_pointer()), align=1)
            row = builder.bitcast(splat(builder, group, _REGISTER_BYTES // 4), registers[0].type)
            pairs = zip(split_registers(builder, builder.extract_value(sums, index)), registers, strict=True)
            updated = [emit(builder, part, row, register) for part, register in pairs]
            sums = builder.insert_value(sums, join_registers(builder, updated), index)
        return sums

    return tile(tile, rows, types.int64, columns), generate


@primitive
def look_up(_typing: Any, table: Any, indices: Any) -> Any:
    """table[index] in every lane, for a table of 16 bytes and byte indices below 16."""

    def one_register(builder: Any, entries: Any, index: Any) -> Any:
        if FORM != "portable":
            name = "llvm.x86.avx2.pshuf.b" if FORM == "avx2" else "llvm.x86.avx512.pshuf.b.512"
            repeated = shuffle(builder, entries, [lane % 16 for lane in range(_REGISTER_BYTES)])
            return call(builder, name, index.type, repeated, index)
        found = constant(I8, [0] * 16)
        for lane in map(I32, range(16)):  # LLVM recognises this as its target's byte shuffle
            entry = builder.extract_element(entries, builder.extract_element(index, lane))
            found = builder.insert_element(found, entry, lane)
        return found

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return join_registers(
            builder, [one_register(builder, values[0], part) for part in split_registers(builder, values[1])]
        )

    return VectorType(table.element, indices.lanes)(table, indices), generate
