"""What threads need to share a walk: sequentially consistent int64 cells, waiting, and calls by address."""

import platform
from typing import Any

from llvmlite import ir
from numba import types

from npu_forward.kernels.program.compiler import primitive
from npu_forward.kernels.vector.types import I32, call


@primitive
def fetch_add(_typing: Any, cell: Any, amount: Any) -> Any:
    """Add to a cell, and return what it held before."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", *values, "seq_cst")

    return types.int64(cell, types.int64), generate


@primitive
def read(_typing: Any, cell: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "seq_cst", align=8)

    return types.int64(cell), generate


@primitive
def pause(_typing: Any) -> Any:
    """Tell the core that this is a spin loop."""

    def generate(_context: Any, builder: Any, _signature: Any, _values: Any) -> None:
        if platform.machine() == "x86_64":
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), generate


@primitive
def yield_core(_typing: Any) -> Any:
    """Let another thread that is waiting for this core run."""

    def generate(_context: Any, builder: Any, _signature: Any, _values: Any) -> None:
        call(builder, "sched_yield", I32)

    return types.void(), generate


@primitive
def call_entry_point(_typing: Any, address: Any, task: Any, scratch: Any, words: Any) -> Any:
    """Run one task of a kernel. `address` is that of its entry point, and `words` that of its arguments."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), values[1:])

    return types.void(types.int64, types.int64, scratch, types.int64), generate
