"""Moving vectors to and from memory. No address needs to be aligned."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from npu_forward.kernels.program.compiler import primitive
from npu_forward.kernels.vector.types import I8, I32, I64, LANES, VectorType, call, constant, splat, suffix

CACHE_LINE = 64


def _store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def row_addresses(builder: Any, start: Any, stride: Any, rows: int) -> list[Any]:
    return [builder.gep(start, [builder.mul(stride, stride.type(row))]) for row in range(rows)]


def _loader(pointer: Any, lanes: int) -> tuple[VectorType, Any]:
    """The result type and the code generator of a load."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.bitcast(values[0], vector.as_pointer()), align=1)

    return VectorType(pointer.dtype, lanes), generate


@primitive
def load(_typing: Any, pointer: Any) -> Any:
    """Load `LANES` elements."""
    result, generate = _loader(pointer, LANES)
    return result(pointer), generate


@primitive
def load_wide(_typing: Any, pointer: Any, lanes: Any) -> Any:
    """Load a constant number of elements, which may fill several registers."""
    result, generate = _loader(pointer, lanes.literal_value)
    return result(pointer, lanes), generate


@primitive
def store(_typing: Any, pointer: Any, vector: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        _store(builder, *values)

    return (types.void(pointer, vector), generate) if pointer.dtype == vector.element else None


@primitive
def store_rows(_typing: Any, pointer: Any, stride: Any, rows: Any) -> Any:
    """Store a tuple of vectors, `stride` elements apart."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        start, step, vectors = values
        for row, address in enumerate(row_addresses(builder, start, step, rows.count)):
            _store(builder, address, builder.extract_value(vectors, row))

    return types.void(pointer, types.int64, rows), generate


@primitive
def load_rows(_typing: Any, pointer: Any, stride: Any, like: Any) -> Any:
    """The inverse of `store_rows`, for a tuple of the same type as `like`."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        start, step, vectors = values
        for row, address in enumerate(row_addresses(builder, start, step, like.count)):
            vector = builder.load(builder.bitcast(address, vectors.type.element.as_pointer()), align=1)
            vectors = builder.insert_value(vectors, vector, row)
        return vectors

    return like(pointer, types.int64, like), generate


def lanes_below(builder: Any, count: Any, lanes: int) -> Any:
    """A mask of the first `count` lanes. Any count that fits 32 bits will do."""
    limit = splat(builder, builder.trunc(count, I32), lanes)
    return builder.icmp_signed("<", constant(I32, list(range(lanes))), limit)


@primitive
def load_first(_typing: Any, pointer: Any, count: Any) -> Any:
    """Load the first `count` of `LANES` elements. The other lanes are 0, and their memory is not touched."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        mask = lanes_below(builder, values[1], LANES)
        name = f"llvm.masked.load.{suffix(vector)}.p0"
        return call(builder, name, vector, values[0], I32(1), mask, ir.Constant(vector, None))

    return VectorType(pointer.dtype, LANES)(pointer, types.int64), generate


@primitive
def store_first(_typing: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Store up to `count` lanes."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        address, value, limit = values
        mask = lanes_below(builder, limit, vector.lanes)
        call(builder, f"llvm.masked.store.{suffix(value.type)}.p0", ir.VoidType(), value, address, I32(1), mask)

    return types.void(pointer, vector, types.int64), generate


@primitive
def pointer_to(_typing: Any, element: Any, address: Any) -> Any:
    """A pointer, or an address held as an integer, as a pointer to `element` (np.int16, say)."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(values[1], context.get_value_type(signature.return_type))

    return types.CPointer(element.dtype)(element, address), generate


@primitive
def address_of(_typing: Any, pointer: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], I64)

    return types.int64(pointer), generate


def emit_prefetch(builder: Any, pointer: Any, for_writing: bool) -> None:
    locality, of_data = I32(3 if for_writing else 2), I32(1)
    address = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(int(for_writing)), locality, of_data)


def _prefetcher(for_writing: bool) -> Callable[..., Any]:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        emit_prefetch(builder, values[0], for_writing)

    def prefetch_line(_typing: Any, pointer: Any) -> Any:
        return types.void(pointer), generate

    return primitive(prefetch_line)


# A prefetch never faults, so any address is safe.
prefetch = _prefetcher(for_writing=False)  # starts reading a line into the second-level cache
prefetch_to_write = _prefetcher(for_writing=True)  # starts taking a line from other cores
