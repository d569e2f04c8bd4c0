"""Keeps compiled kernels on disk, each in one file that starts with the digest of the rest.

Numba's own cache runs whatever bytes it finds, and needs a folder that it can write to even when it only reads.
"""

import functools
import hashlib
import pickle
from pathlib import Path
from typing import Any

import llvmlite.binding
from numba.core import compiler, serialize

from npu_forward.files import write_whole
from npu_forward.log import logger

_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def _prepare_to_compile() -> None:
    # Kernels' loops are as wide as they should be. LLVM would unroll them again at each level of inlining.
    llvmlite.binding.set_option("npu-forward", "--unroll-runtime=false")
    llvmlite.binding.set_option("npu-forward", "--unroll-allow-partial=false")
    logger().info("compiling kernels for this CPU; this happens once and takes up to a minute")


@functools.cache
def _warn_unwritable(folder: Path, reason: str | None) -> None:
    logger().warning(f"cannot keep compiled kernels in {folder} ({reason}), so each start compiles them again")


class CodeFile:
    """One kernel's cache, with the two methods that Numba calls."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load_overload(self, _signature: Any, context: Any) -> Any:
        """None if the kernel has to be compiled."""
        try:
            content = self._path.read_bytes()
        except OSError:
            content = b""
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != hashlib.sha256(code).digest():
            _prepare_to_compile()
            return None
        context.refresh()
        return compiler.CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, _signature: Any, result: Any) -> None:
        code = serialize.dumps(result._reduce())
        try:
            write_whole(self._path, hashlib.sha256(code).digest() + code)
        except OSError as error:
            _warn_unwritable(self._path.parent, error.strerror)
