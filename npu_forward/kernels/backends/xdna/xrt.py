"""The only module that touches pyxrt, which crashes the process where other libraries raise.

It uses what XRT 2.18 has: an xclbin and an instruction buffer. Every failure leaves here as a `LaunchError`.
"""

import contextlib
import ctypes
import errno
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from npu_forward.errors import LaunchError
from npu_forward.kernels.backends.xdna.system import MEMLOCK_CURE, Npu

WAIT_MS = 50  # `wait` holds the GIL
HANG_MS = 10_000  # the driver's watchdog acts after 2 s, and should be first
_OPCODE, _STREAM, _STREAM_BYTES, _ACTIVATIONS, _WEIGHTS, _SUMS = range(6)  # mlir-aie's kernel arguments
_RUN_STREAM = 3
_HOST_BANK = 0  # belongs to no context, so one copy of the weights serves every family
_CURES = {
    "No such device": "XRT sees no NPU; install its XDNA plugin (libxrt-npu2 or xrt-plugin-amdxdna)",
    f"err=-{errno.EAGAIN})": f"the memlock limit is used up; {MEMLOCK_CURE}",
    "CREATE_HWCTX": "the NPU has no hardware context left; close other programs that use it",
}
# What `wait` raises of a sound run: after a signal, and when its time is up on the sync object that real drivers give.
_STILL_RUNNING = (f"err=-{errno.EINTR})", "unexpected command state")
_SEARCHED = ("usr/lib/python3*/*-packages", "usr/lib*/python3*/site-packages", "opt/xilinx/xrt/python")


def import_pyxrt() -> Any:
    try:
        import pyxrt
    except ImportError as error:
        raise LaunchError(why_not_importable(error)) from None
    if not hasattr(pyxrt, "hw_context") or not hasattr(pyxrt.device, "register_xclbin"):
        raise LaunchError(f"{pyxrt.__file__} is too old; install XRT 2.18 or later")
    return pyxrt


def why_not_importable(error: ImportError, root: Path = Path("/")) -> str:
    """pyxrt is built for one Python version, and any other sees no module at all."""
    if not isinstance(error, ModuleNotFoundError):
        return f"pyxrt does not load ({error}); reinstall XRT"
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    found: dict[str, Path] = {}  # by Python version
    for folder in _SEARCHED:
        for path in sorted(root.glob(f"{folder}/pyxrt.*.so")):
            if match := re.search(r"cpython-3(\d+)", path.name):
                found[f"3.{match[1]}"] = path
    if running in found:
        return f"{found[running]} is not on this Python's path; link it into the venv's site-packages"
    for version, path in found.items():
        return (
            f"{path} is built for Python {version}, and this is {running};"
            f" make the venv with `python{version} -m venv --system-site-packages`"
        )
    return "pyxrt is not installed; install XRT's Python binding (python3-xrt; PyPI's `xrt` is something else)"


def _explained(error: RuntimeError) -> LaunchError:
    """XRT's errors are all RuntimeError, with the cause only in the text."""
    text = " ".join(str(error).split())
    cure = next((cure for fragment, cure in _CURES.items() if fragment in text), None)
    return LaunchError(f"{cure} (XRT: {text})" if cure else f"XRT: {text}")


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _explained(error) from None


class Card:
    """The open NPU."""

    def __init__(self, npu: Npu) -> None:
        self.pyxrt = import_pyxrt()
        if npu.node and not os.access(npu.node, os.R_OK | os.W_OK):
            raise LaunchError(f"no permission to open {npu.node}; join its group (usually render) and log in again")
        with _explaining():
            self.handle = self.pyxrt.device(npu.address)
        binding = Path(self.pyxrt.__file__).stat()  # pyxrt has no version to ask for
        self.identity = f"{npu.name}, {npu.driver}, firmware {npu.firmware}, pyxrt {binding.st_size}-{binding.st_mtime}"


class Buffer:
    """Memory that both sides use. The NPU is not cache-coherent, so each hand-over needs a sync.

    `bytes` does not keep the memory alive, so no view of it may outlive this object.
    """

    def __init__(self, card: Card, size: int, stream_bank: int | None = None) -> None:
        pyxrt = card.pyxrt
        place = (pyxrt.bo.host_only, _HOST_BANK) if stream_bank is None else (pyxrt.bo.cacheable, stream_bank)
        with _explaining():
            self.handle = pyxrt.bo(card.handle, size, *place)
            self.bytes = np.frombuffer(self.handle.map(), np.int8)
        self.address: int = self.bytes.ctypes.data
        self._to_device = pyxrt.xclBOSyncDirection.XCL_BO_SYNC_BO_TO_DEVICE
        self._from_device = pyxrt.xclBOSyncDirection.XCL_BO_SYNC_BO_FROM_DEVICE
        self.send(size)  # or a dirty cache line could later overwrite what the device has written

    def send(self, size: int) -> None:
        self._sync(self._to_device, size)

    def receive(self, size: int) -> None:
        self._sync(self._from_device, size)

    def _sync(self, direction: Any, size: int) -> None:
        try:
            self.handle.sync(direction, size, 0)
        except RuntimeError as error:
            raise _explained(error) from None


class Context:
    """One family's array image, loaded. It ends when the last stream that uses it does."""

    def __init__(self, card: Card, xclbin: Path) -> None:
        self.card = card
        with _explaining():
            image = card.pyxrt.xclbin(str(xclbin))
            kernels = image.get_kernels()
            if not kernels or kernels[0].get_num_args() <= _SUMS:  # an index past the last would crash
                raise LaunchError(f"{xclbin} has no kernel with mlir-aie's arguments")
            card.handle.register_xclbin(image)
            self._handle = card.pyxrt.hw_context(card.handle, image.get_uuid())
            self.kernel = card.pyxrt.kernel(self._handle, kernels[0].get_name())


class Stream:
    """One shape's instructions, and the run that every launch of that shape reuses.

    Arguments go through `set_arg`, because calling the kernel ignores those that it cannot convert.
    """

    def __init__(self, context: Context, instructions: bytes, activations: Buffer, sums: Buffer) -> None:
        pyxrt = context.card.pyxrt
        self._states = pyxrt.ert_cmd_state
        with _explaining():
            code = Buffer(context.card, len(instructions), context.kernel.group_id(_STREAM))
            code.bytes[:] = np.frombuffer(instructions, np.int8)
            code.send(len(instructions))
            self._run = pyxrt.run(context.kernel)
            self._run.set_arg(_OPCODE, _RUN_STREAM)
            self._run.set_arg(_STREAM, code.handle)
            self._run.set_arg(_STREAM_BYTES, len(instructions))
            self._run.set_arg(_ACTIVATIONS, activations.handle)
            self._run.set_arg(_SUMS, sums.handle)
        self._in_use = context, code, activations, sums
        self._weights: Buffer | None = None  # of the run in flight

    def start(self, weights: Buffer) -> None:
        """After any exception here or in `wait`, neither this stream nor its buffers may be used again.

        A run cannot be cancelled, and freeing an unfinished one aborts the process, even at exit. So the run and
        its buffers hold an extra reference from before the start until the device is known to be done with them.
        """
        try:
            self._run.set_arg(_WEIGHTS, weights.handle)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            self._weights = weights
            try:
                self._run.start()
            except RuntimeError:  # the driver did not take it
                self._let_go()
                raise
        except RuntimeError as error:
            raise _explained(error) from None

    def wait(self) -> None:
        """For the run that was started, if there is one."""
        if self._weights is None:
            return
        try:
            try:
                state = self._final_state()
            except KeyboardInterrupt:
                if self._final_state() is not None:
                    self._let_go()
                raise
        except RuntimeError as error:
            raise _explained(error) from None
        if state is None:
            raise LaunchError(f"the NPU hung: a launch was still running after {HANG_MS // 1000} s")
        self._let_go()
        if state == self._states.ERT_CMD_STATE_TIMEOUT:
            raise LaunchError("the driver's watchdog ended a launch on the NPU")
        if state != self._states.ERT_CMD_STATE_COMPLETED:
            raise LaunchError(f"a launch on the NPU ended in {state.name}")

    def _let_go(self) -> None:
        self._weights = None
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    def _final_state(self) -> Any:
        """The run's last state, or None if it hangs. Slices are counted, so that a suspend is not taken for a hang."""
        timeout = self._states.ERT_CMD_STATE_TIMEOUT
        for _ in range(HANG_MS // WAIT_MS):
            try:
                state = self._run.wait(WAIT_MS)
            except RuntimeError as error:
                if not any(fragment in str(error) for fragment in _STILL_RUNNING):
                    raise
                continue
            # `wait` says TIMEOUT of a run that is still going too; `state` only of one that the driver killed.
            if state != timeout:
                return state
            if self._run.state() == timeout:
                return self._run.wait(WAIT_MS)
        return None
