"""Primitives that move values between lanes, for data that lies in pairs and runs."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from npu_forward.kernels.program.compiler import primitive
from npu_forward.kernels.vector.dots import DOT_WORDS, join_registers, split_registers
from npu_forward.kernels.vector.types import I32, VectorType, call, constant, shuffle, suffix

RUN = 8  # pairs that `accumulate_runs` takes from each row


def _picking(lanes_of: Callable[[int], range]) -> Callable[..., Any]:
    """A primitive that takes half of a vector's lanes."""

    def typer(_typing: Any, vector: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return shuffle(builder, values[0], lanes_of(vector.lanes))

        return VectorType(vector.element, vector.lanes // 2)(vector), generate

    return primitive(typer)


evens = _picking(lambda lanes: range(0, lanes, 2))
odds = _picking(lambda lanes: range(1, lanes, 2))
lower_half = _picking(lambda lanes: range(lanes // 2))
upper_half = _picking(lambda lanes: range(lanes // 2, lanes))


@primitive
def joined(_typing: Any, lower: Any, upper: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return join_registers(builder, list(values))

    return VectorType(lower.element, 2 * lower.lanes)(lower, upper), generate


@primitive
def doubled(_typing: Any, vector: Any) -> Any:
    """a, b, ... as a, a, b, b, ..."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return shuffle(builder, values[0], [lane // 2 for lane in range(2 * vector.lanes)])

    return VectorType(vector.element, 2 * vector.lanes)(vector), generate


@primitive
def repeated(_typing: Any, vector: Any, lanes: Any) -> Any:
    """a, b, ... again and again, up to a constant number of lanes."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return shuffle(builder, values[0], [lane % vector.lanes for lane in range(lanes.literal_value)])

    return VectorType(vector.element, lanes.literal_value)(vector, lanes), generate


def _folding(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """A primitive that reduces each run of a constant number of lanes to one, neighbours first."""

    def typer(_typing: Any, vector: Any, run: Any) -> Any:
        result = VectorType(vector.element, vector.lanes // run.literal_value)

        def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            folded = values[0]
            while (lanes := folded.type.count) > result.lanes:
                folded = combine(builder, *(shuffle(builder, folded, range(odd, lanes, 2)) for odd in (0, 1)))
            return folded

        return result(vector, run), generate

    return primitive(typer)


run_sums = _folding(lambda builder, even, odd: builder.fadd(even, odd))
run_maxima = _folding(lambda builder, even, odd: builder.select(builder.fcmp_ordered(">", even, odd), even, odd))


@primitive
def whole_part(_typing: Any, vector: Any) -> Any:
    """Floats as int64, rounded towards zero."""
    result = VectorType(types.int64, vector.lanes)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.fptosi(values[0], context.get_value_type(result))

    return result(vector), generate


@primitive
def store_spaced(_typing: Any, pointer: Any, vector: Any) -> Any:
    """Store into every second element. Another thread may be writing those in between."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        lanes = range(2 * vector.lanes)
        spaced = shuffle(builder, values[1], [lane // 2 for lane in lanes])
        mask = constant(ir.IntType(1), [1 - lane % 2 for lane in lanes])
        call(builder, f"llvm.masked.store.{suffix(spaced.type)}.p0", ir.VoidType(), spaced, values[0], I32(1), mask)

    return types.void(pointer, vector), generate


@primitive
def accumulate_runs(_typing: Any, tile: Any, rows: Any, columns: Any) -> Any:
    """tile[r][c] += pair r * RUN + c % RUN of `rows` . pair c of `columns`, on int16."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        sums, start, packed = values
        runs = builder.bitcast(start, ir.VectorType(I32, RUN).as_pointer())
        for index in range(tile.count):
            run = builder.load(builder.gep(runs, [I32(index)]), align=1)
            row = builder.bitcast(shuffle(builder, run, [lane % RUN for lane in range(tile.dtype.lanes)]), packed.type)
            parts = (split_registers(builder, each) for each in (builder.extract_value(sums, index), row, packed))
            updated = [DOT_WORDS(builder, *registers) for registers in zip(*parts, strict=True)]
            sums = builder.insert_value(sums, join_registers(builder, updated), index)
        return sums

    return tile(tile, rows, columns), generate
