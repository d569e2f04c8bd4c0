"""Local inference for AMD Ryzen AI machines, with one answer on every route."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npu_forward.errors import BatchCheckError, ContextOverflowError, ForwardError, InputError, LaunchError, ModelError

if TYPE_CHECKING:
    from npu_forward.runtime.engine import Engine
    from npu_forward.runtime.generation.completion import Completion, TokenLogprob
    from npu_forward.runtime.generation.events import Text, ToolCall
    from npu_forward.runtime.transcriber import Transcriber

__all__ = [
    "BatchCheckError",
    "Completion",
    "ContextOverflowError",
    "Engine",
    "ForwardError",
    "InputError",
    "LaunchError",
    "ModelError",
    "Text",
    "TokenLogprob",
    "ToolCall",
    "Transcriber",
]

# Loaded on first use, so that `--help` does not wait for Numba.
_MODULES = {
    "Completion": "runtime.generation.completion",
    "Engine": "runtime.engine",
    "Text": "runtime.generation.events",
    "TokenLogprob": "runtime.generation.completion",
    "ToolCall": "runtime.generation.events",
    "Transcriber": "runtime.transcriber",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
