"""Local inference for AMD Ryzen AI machines, with one answer on every route."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npu_forward.errors import BatchCheckError, ForwardError, InputError, LaunchError, ModelError

if TYPE_CHECKING:
    from npu_forward.runtime.engine import Completion, Engine
    from npu_forward.runtime.transcriber import Transcriber

__all__ = [
    "BatchCheckError",
    "Completion",
    "Engine",
    "ForwardError",
    "InputError",
    "LaunchError",
    "ModelError",
    "Transcriber",
]

# Loaded on first use, so that `--help` does not wait for Numba.
_MODULES = {"Completion": "runtime.engine", "Engine": "runtime.engine", "Transcriber": "runtime.transcriber"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
