"""Keeps compiled kernels on disk, and loads them into the process.

A kernel's file is a digest of the rest, the name of its entry point on a line, and an object file. Numba's own cache
is not used: it runs whatever bytes it finds, needs a folder that it can write to even when it only reads, and sets up
the whole compiler before it loads anything, which takes longer than opening a model.
"""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from npu_forward.files import write_whole
from npu_forward.log import logger

_DIGEST_BYTES = hashlib.sha256().digest_size


class MachineCode(NamedTuple):
    symbol: str  # of the entry point
    object_file: bytes


class EntryPoint:
    """Machine code that is ready to run. `address` is valid for as long as this object lives."""

    def __init__(self, code: MachineCode) -> None:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        empty_module = llvm.parse_assembly(str(ir.Module()))
        self._engine = llvm.create_mcjit_compiler(empty_module, machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(code.symbol)


def read_code(path: Path) -> MachineCode | None:
    """None if the file is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, body = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if digest != hashlib.sha256(body).digest():
        return None
    symbol, _, object_file = body.partition(b"\n")
    return MachineCode(symbol.decode(), object_file)


def keep_code(path: Path, code: MachineCode) -> None:
    """A folder that cannot be written to costs a warning, and time at the next start."""
    body = code.symbol.encode() + b"\n" + code.object_file
    try:
        write_whole(path, hashlib.sha256(body).digest() + body)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


@functools.cache
def _warn_unwritable(folder: Path, reason: str | None) -> None:
    logger().warning(f"cannot keep compiled kernels in {folder} ({reason}), so each start compiles them again")
