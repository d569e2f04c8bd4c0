"""Safetensors files that kernels can use in place.

The safetensors library copies on reading and does not align on writing, so packs use the format directly.
"""

import json
import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.program.buffers import prefer_huge_pages

_ALIGNMENT = 64
DTYPES: dict[str, np.dtype[Any]] = {
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _place_in_file(tensor: NDArray[Any]) -> tuple[bool, int]:
    """The format allows no gaps. So tensors of uneven size go last, and wider elements before narrower ones."""
    return tensor.nbytes % _ALIGNMENT != 0, -tensor.itemsize


def serialise(tensors: Mapping[str, NDArray[Any]]) -> Iterator[bytes | memoryview]:
    """The file's bytes."""
    ordered = sorted(tensors.items(), key=lambda item: _place_in_file(item[1]))
    header, offset = {}, 0
    for name, tensor in ordered:
        span = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        yield np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def map_tensors(path: Path) -> dict[str, NDArray[Any]]:
    """Read-only views of the file."""
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        prefer_huge_pages(memory)
        start = 8 + int.from_bytes(memory[:8], "little")
        data = np.frombuffer(memory, np.uint8, offset=start)
        return {
            name: data[slice(*entry["data_offsets"])].view(DTYPES[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in json.loads(memory[8:start]).items()
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path} is damaged ({error}); import the model again") from None
