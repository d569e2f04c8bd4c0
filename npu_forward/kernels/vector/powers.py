"""Powers of two for softmax, whose inner loop is worth a shorter form where the CPU has one."""

from typing import Any

from llvmlite import ir

from npu_forward.kernels.program.compiler import compiled, primitive
from npu_forward.kernels.vector.dots import FORM, join_registers
from npu_forward.kernels.vector.lanes import exp2, multiply_add
from npu_forward.kernels.vector.types import I16, I32, LANES, Vector, call, shuffle

# Immediate operands of AVX-512 instructions.
_FLOOR_QUIETLY = I32(9)  # round down, and raise no precision exception
_CURRENT_ROUNDING = I32(4)
_ALL_LANES = I16(-1)


def _by_register(builder: Any, name: str, vectors: Any, *options: Any) -> Any:
    """Emit an AVX-512 instruction for each register's worth of these vectors, and join the results."""
    intrinsic = f"llvm.x86.avx512.mask.{name}.ps.512"
    registers = []
    for first in range(0, vectors[0].type.count, LANES):
        operands = [shuffle(builder, vector, range(first, first + LANES)) for vector in vectors]
        register = operands[0].type
        masked_lanes = ir.Constant(register, None)  # what masked lanes would hold, if there were any
        registers.append(
            call(builder, intrinsic, register, *operands, *options, masked_lanes, _ALL_LANES, _CURRENT_ROUNDING)
        )
    return join_registers(builder, registers)


@primitive
def _above_floor(_typing: Any, vector: Any) -> Any:
    """vector - floor(vector)"""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _by_register(builder, "reduce", values, _FLOOR_QUIETLY)

    return vector(vector), generate


@primitive
def _times_two_to_the_floor(_typing: Any, vector: Any, exponent: Any) -> Any:
    """vector * 2 ** floor(exponent)"""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return _by_register(builder, "scalef", values)

    return vector(vector, exponent), generate


@compiled
def _short_exp2(exponent: Vector) -> Vector:
    fraction = _above_floor(exponent)
    # A polynomial for 2 ** fraction, between 0 and 1.
    power = multiply_add(fraction, 1.3426684e-2, 5.2242474e-2)
    power = multiply_add(power, fraction, 2.4128021e-1)
    power = multiply_add(power, fraction, 6.9304484e-1)
    return _times_two_to_the_floor(multiply_add(power, fraction, 1.0), exponent)


# 2 ** exponent within 3e-6, exactly 1 at 0, for whole vectors of `LANES`. Below -100 it is 2 ** -100 at most.
softmax_exp2 = _short_exp2 if FORM == "avx512-vnni" else exp2
