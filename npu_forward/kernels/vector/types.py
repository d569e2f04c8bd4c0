"""The vector type that kernels compute with, its operators, and pointer arithmetic.

Operators work lane by lane, and a scalar operand is converted to the lanes' type. Integers are signed and
wrap. No float operation may be reordered, so a result does not depend on the code around it.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

type Vector = Any  # how kernels annotate a value of `VectorType`
LANES = 16  # floats in a vector on every CPU, which fixes the order of reductions
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element = element
        self.lanes = lanes
        super().__init__(f"{element}x{lanes}")

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, types.Float)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def constant(element: Any, values: list[Any]) -> Any:
    return ir.Constant(ir.VectorType(element, len(values)), values)


def shuffle(builder: Any, first: Any, lanes: Any, second: Any = None) -> Any:
    """The given lanes of `first` followed by `second`."""
    return builder.shuffle_vector(first, first if second is None else second, constant(I32, list(lanes)))


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    """A vector with `scalar` in every lane."""
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return shuffle(builder, single, [0] * lanes)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call a function by name, declaring it on first use."""
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def suffix(vector: Any) -> str:
    """How LLVM spells a vector type in the name of an overloaded intrinsic."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The arguments as vectors of the result's type."""
    result = signature.return_type
    vectors = []
    for value, given in zip(values, signature.args, strict=True):
        if isinstance(given, VectorType):
            vectors.append(value)
        else:
            scalar = context.cast(builder, value, given, result.element)
            vectors.append(splat(builder, scalar, result.lanes))
    return vectors


def _define(operations: list[Any], on_floats: str | None, on_integers: str | None) -> None:
    """Make Python operators work on vectors, as the `IRBuilder` methods with these names."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, _keywords: Any) -> Any:
            vectors = {argument for argument in arguments if isinstance(argument, VectorType)}
            if len(vectors) != 1:
                return None
            [result] = vectors
            return result(*arguments)  # calling a Numba type makes a signature that returns it

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        instruction = on_floats if signature.return_type.is_float else on_integers
        return getattr(builder, str(instruction))(*operands(context, builder, signature, values))

    for operation in operations:
        infer_global(operation)(Template)
        for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(operation, *pair)(lower)


_define([operator.add, operator.iadd], "fadd", "add")
_define([operator.sub, operator.isub], "fsub", "sub")
_define([operator.mul, operator.imul], "fmul", "mul")
_define([operator.truediv], "fdiv", None)
_define([operator.and_], None, "and_")
_define([operator.or_], None, "or_")
_define([operator.lshift], None, "shl")
_define([operator.rshift], None, "lshr")  # shifts zeros in


@infer_global(operator.add)
@infer_global(operator.iadd)
class _PointerOffset(AbstractTemplate):  # type: ignore[misc]
    """`pointer + n` moves by n elements, as in C."""

    def generic(self, arguments: Any, _keywords: Any) -> Any:
        pointer, offset = arguments
        if isinstance(pointer, types.CPointer) and isinstance(offset, types.Integer):
            return pointer(pointer, types.int64)
        return None


def _offset_pointer(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


lower_builtin(operator.add, types.CPointer, types.int64)(_offset_pointer)
lower_builtin(operator.iadd, types.CPointer, types.int64)(_offset_pointer)
