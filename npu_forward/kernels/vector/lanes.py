"""Lane-wise arithmetic, conversions and reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from npu_forward.kernels.program.compiler import compiled, primitive
from npu_forward.kernels.vector.memory import lanes_below
from npu_forward.kernels.vector.types import I32, LANES, Vector, VectorType, call, constant, operands, shuffle, suffix

LOG2_E = 1.4426950408889634
_MANTISSA_BITS = 23
_ROUNDER = 1.5 * 2**_MANTISSA_BITS  # adding it leaves the nearest integer (ties to even) in a float's low bits


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A code generator that calls `emit(builder, *operands)`, with scalar arguments spread over all lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *operands(context, builder, signature, values))

    return generate


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _fused(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.{suffix(left.type)}", left.type, left, right, addend)


def _magnitude(builder: Any, vector: Any) -> Any:
    return call(builder, f"llvm.fabs.{suffix(vector.type)}", vector.type, vector)


@primitive
def full(_typing: Any, value: Any) -> Any:
    """A vector of `LANES` floats that all have this value."""
    return VectorType(types.float32, LANES)(value), _lanewise(lambda _builder, vector: vector)


@primitive
def full_wide(_typing: Any, value: Any, lanes: Any) -> Any:
    """Like `full`, with a constant number of lanes."""
    result = VectorType(types.float32, lanes.literal_value)
    return result(value, lanes), _lanewise(lambda _builder, vector, _lanes: vector)


@primitive
def maximum(_typing: Any, vector: Any, other: Any) -> Any:
    return vector(vector, other), _lanewise(_larger)


@primitive
def minimum(_typing: Any, vector: Any, other: Any) -> Any:
    return vector(vector, other), _lanewise(_smaller)


@primitive
def multiply_add(_typing: Any, vector: Any, factor: Any, addend: Any) -> Any:
    return vector(vector, factor, addend), _lanewise(_fused)


@primitive
def absolute(_typing: Any, vector: Any) -> Any:
    return vector(vector), _lanewise(_magnitude)


@primitive
def keep_between(_typing: Any, vector: Any, first: Any, end: Any, otherwise: Any) -> Any:
    """Lanes `first` to `end - 1` of `vector`, and `otherwise` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        below_first = lanes_below(builder, values[1], vector.lanes)
        below_end = lanes_below(builder, values[2], vector.lanes)
        kept, _, _, filler = operands(context, builder, signature, values)
        return builder.select(builder.and_(builder.not_(below_first), below_end), kept, filler)

    return vector(vector, types.int64, types.int64, otherwise), generate


@primitive
def convert(_typing: Any, element: Any, vector: Any) -> Any:
    """Integer lanes as floats, or as wider or narrower integers."""
    result = VectorType(element.dtype, vector.lanes)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        if result.is_float:
            instruction = builder.sitofp if vector.element.signed else builder.uitofp
        elif result.element.bitwidth < vector.element.bitwidth:
            instruction = builder.trunc
        else:
            instruction = builder.sext if vector.element.signed else builder.zext
        return instruction(values[1], context.get_value_type(result))

    return result(element, vector), generate


@primitive
def reinterpret(_typing: Any, element: Any, vector: Any) -> Any:
    """The same bits as lanes of another type."""
    result = VectorType(element.dtype, vector.lanes * vector.element.bitwidth // element.dtype.bitwidth)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.bitcast(values[1], context.get_value_type(result))

    return result(element, vector), generate


@primitive
def butterfly(_typing: Any, vector: Any, distance: Any) -> Any:
    """One stage of a Hadamard transform: lanes (a, b) that are `distance` apart become (a + b, a - b)."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        lanes, bit = range(vector.lanes), distance.literal_value
        partners = shuffle(builder, values[0], [lane ^ bit for lane in lanes])
        signs = constant(values[0].type.element, [-1.0 if lane & bit else 1.0 for lane in lanes])
        return _fused(builder, values[0], signs, partners)

    return vector(vector, distance), generate


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    """A primitive that folds the upper half of a vector onto the lower until one lane is left."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        vector = values[0]
        while vector.type.count > 1:
            half = vector.type.count // 2
            low = shuffle(builder, vector, range(half))
            high = shuffle(builder, vector, range(half, 2 * half))
            vector = combine(builder, low, high)
        return builder.extract_element(vector, I32(0))

    def reduce_lanes(_typing: Any, vector: Any) -> Any:
        return vector.element(vector), generate

    return primitive(reduce_lanes)


lane_sum = _reduction(lambda builder, low, high: builder.fadd(low, high))
lane_max = _reduction(_larger)


@compiled
def round_to(element: Any, vector: Vector) -> Vector:
    """The nearest int8 or int16, ties to even. Values must be in range."""
    return convert(element, reinterpret(np.int32, vector + _ROUNDER))


@compiled
def exp2(exponent: Vector) -> Vector:
    """2 ** exponent within 3e-7, exactly 1 at 0. Exponents below -100 count as -100; none may pass 127."""
    exponent = maximum(exponent, -100.0)
    rounded = exponent + _ROUNDER
    fraction = exponent - (rounded - _ROUNDER)
    # A polynomial for 2 ** fraction, between -0.5 and 0.5.
    power = multiply_add(fraction, 1.3264727e-3, 9.6715126e-3)
    power = multiply_add(power, fraction, 5.5507337e-2)
    power = multiply_add(power, fraction, 2.4022242e-1)
    power = multiply_add(power, fraction, 6.9314698e-1)
    power = multiply_add(power, fraction, 1.0)
    # The whole part of the exponent is in the low bits of `rounded`. It is added to the exponent field of `power`.
    whole_part = reinterpret(np.int32, rounded) << _MANTISSA_BITS
    return reinterpret(np.float32, reinterpret(np.int32, power) + whole_part)


@compiled
def times_sigmoid(value: Vector, argument: Vector) -> Vector:
    """value / (1 + e ** -argument)"""
    return value / (exp2(minimum(argument * -LOG2_E, 100.0)) + 1.0)
