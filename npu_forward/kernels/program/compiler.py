"""Turns kernels into machine code.

A kernel is a function `kernel(task, scratch, *arguments)`. Its arguments are bound in Python and reach it as
a block of 64-bit words: an array arrives as a typed pointer, an int as int64, a float as float32, None as
None, and a NamedTuple of these as itself. Each combination of argument types is compiled separately.
"""

import functools
import hashlib
import os
import re
import struct
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_jitable, register_model

from npu_forward.kernels.program.buffers import ceil_div, round_up
from npu_forward.kernels.program.code_cache import EntryPoint, MachineCode, keep_code, read_code
from npu_forward.log import logger
from npu_forward.settings import read_settings

type Pointer = Any  # a NumPy array where it is bound, the address of its first element in a kernel

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions, no allocation, and never fastmath

# These two stay plain Python functions, and become callable from kernels as well.
for _helper in (ceil_div, round_up):
    register_jitable(forceinline=True, **_OPTIONS)(_helper)


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a kernel, or a function that kernels call. Neither can be called from Python."""
    jit = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(Function, jit(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """As `compiled`, but with no machine code of its own. That saves time where a function has much of it."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a Numba intrinsic: an operation that kernels call, written as the LLVM code that it stands for.

    `typer` gets the types of the arguments, with constants as literals. It returns the signature, spelled
    `result_type(*argument_types)`, and the function that emits the code. None refuses these types.
    """
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(typer))


@dataclass(frozen=True)
class Constant:
    """An argument that a kernel is compiled for. A primitive that is given it finds `value` on its type."""

    value: Hashable


class _ConstantType(types.Dummy):  # type: ignore[misc]
    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(f"Constant({value!r})")


register_model(_ConstantType)(models.OpaqueModel)


def flatten(value: Any, words: list[int]) -> Hashable:
    """Append the words of `value`, and return a description of its type."""
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("kernels take contiguous arrays")
        words.append(value.ctypes.data)
        return cast(Hashable, value.dtype)
    if isinstance(value, tuple):
        return (type(value), *[flatten(member, words) for member in value])
    if isinstance(value, float | np.floating):
        [bits] = struct.unpack("q", struct.pack("d", value))
        words.append(bits)
        return "float32"
    if isinstance(value, Constant):
        return value
    if value is None:
        return "none"
    words.append(int(value))
    return "int64"


def _numba_type(description: Any) -> Any:
    """The type that a description from `flatten` stands for."""
    if isinstance(description, np.dtype):
        return types.CPointer(numba.from_dtype(description))
    if isinstance(description, Constant):
        return _ConstantType(description.value)
    if isinstance(description, str):
        return getattr(types, description)
    container, *members = description
    member_types = [_numba_type(member) for member in members]
    return types.BaseTuple.from_types(member_types, None if container is tuple else container)


def _unflattener(arguments_type: Any) -> Callable[..., Any]:
    """The inverse of `flatten` for one type, as a primitive."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        taken = 0

        def take(wanted: Any) -> Any:
            nonlocal taken
            if isinstance(wanted, types.BaseTuple):
                return context.make_tuple(builder, wanted, [take(member) for member in wanted])
            if wanted == types.none or isinstance(wanted, _ConstantType):
                return context.get_dummy_value()
            word = builder.load(builder.gep(arguments[0], [context.get_constant(types.int64, taken)]))
            taken += 1
            if wanted == types.float32:
                double = builder.bitcast(word, context.get_value_type(types.float64))
                return context.cast(builder, double, types.float64, wanted)
            return word if wanted == types.int64 else builder.inttoptr(word, context.get_value_type(wanted))

        return take(arguments_type)

    def unflatten_words(_typing: Any, words: Any) -> Any:
        return arguments_type(words), generate

    return primitive(unflatten_words)


@functools.cache
def _source(module: str) -> str:
    return Path(str(sys.modules[module].__file__)).read_text("utf-8")


@functools.cache
def _sources_digest(module: str) -> str:
    """The digest of a module and of every kernel module that it imports, directly or not."""
    modules = [module]
    for importer in modules:  # the list grows as imports are found
        imported = re.findall(r"^from (npu_forward\.kernels[\w.]*) import", _source(importer), re.MULTILINE)
        for name in imported:
            if name in sys.modules and name not in modules:
                modules.append(name)
    return hashlib.sha256("".join(map(_source, modules)).encode()).hexdigest()


@functools.cache
def _target() -> Hashable:
    """All that machine code depends on, apart from its source.

    Creating Numba's target context also tells LLVM where Numba's runtime functions are, which loaded code may call.
    """
    return sys.implementation.cache_tag, numba.__version__, cpu_target.target_context.codegen().magic_tuple()


# A child that was forked in the middle of a compilation would wait for Numba's lock for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)

# The two globals of `_entry`. Each compiled copy of it gets its own values for them.
kernel: Any
unflatten: Any


def _entry(task: int, scratch: Pointer, words: Pointer) -> None:
    kernel(task, scratch, *unflatten(words))  # noqa: F821


@functools.cache
def _prepare_to_compile() -> None:
    # Loops in kernels are already as wide as they should be. LLVM would unroll them again at each level of inlining.
    llvm.set_option("npu-forward", "--unroll-runtime=false")
    llvm.set_option("npu-forward", "--unroll-allow-partial=false")
    logger().info("compiling kernels for this CPU; this happens once and takes up to a minute")


def _compile(function: Any, description: Hashable, name: str) -> MachineCode:
    _prepare_to_compile()
    entry_globals = {"__name__": __name__, "kernel": function, "unflatten": _unflattener(_numba_type(description))}
    entry = FunctionType(_entry.__code__, entry_globals, name)
    entry.__qualname__ = name
    arguments = types.int64, types.CPointer(types.float32), types.CPointer(types.int64)
    callback = CFunc(entry, (arguments, types.void), locals={}, options=dict(_OPTIONS))
    callback.compile()
    return MachineCode(callback.native_name, callback._library._get_compiled_object())


@functools.cache
def code_folder() -> Path:
    return Path(numba.config.CACHE_DIR or read_settings().home / "compiled")


@functools.cache
def entry_point(function: Any, description: Hashable) -> EntryPoint:
    """The C function `(task, scratch, words)` that calls a kernel on arguments of this description."""
    identity = _sources_digest(function.__module__), description, _target()
    name = f"{function.__name__}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    path = code_folder() / f"{name}.code"
    with global_compiler_lock:
        code = read_code(path)
        if code is None:
            code = _compile(function, description, name)
            keep_code(path, code)
        return EntryPoint(code)
