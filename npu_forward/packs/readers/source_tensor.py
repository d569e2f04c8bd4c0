"""A checkpoint's tensor, read a few rows at a time, and views that undo the ways in which files combine tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from npu_forward.errors import ModelError

RowReader = Callable[[int, int], NDArray[Any]]

# MXFP4's numbers: E2M1 is a 4-bit float, and E8M0 a power of two.
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)  # of each byte, low nibble first
_E8M0 = np.append(np.exp2(np.arange(255) - 127.0), np.nan).astype(np.float32)
_MXFP4_BLOCK = 32


@dataclass(frozen=True, eq=False)
class SourceTensor:
    """`read(first, end)` counts rows through all axes but the last. A vector's rows are its elements."""

    label: str  # its name in the file, for messages
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    read: RowReader
    quantised_bits: float | None = None  # of each value in the file, if `read` decodes them from blocks

    def entries(self, first: int, end: int) -> NDArray[Any]:
        """`tensor[first:end]`"""
        rows = math.prod(self.shape[1:-1])
        return self.read(first * rows, end * rows).reshape(end - first, *self.shape[1:])

    def __getitem__(self, index: int) -> Self:
        start = index * math.prod(self.shape[1:-1])

        def read(first: int, end: int) -> NDArray[Any]:
            if len(self.shape) == 2:  # the entry is a vector, whose rows are the elements of one row here
                return self.read(index, index + 1)[0, first:end]
            return self.read(start + first, start + end)

        return replace(self, shape=self.shape[1:], read=read)

    def rows(self, first: int, count: int, step: int = 1) -> Self:
        """Of a vector or a matrix."""

        def read(start: int, end: int) -> NDArray[Any]:
            return self.read(first + start * step, first + (end - 1) * step + 1)[::step]

        return replace(self, shape=(count, *self.shape[1:]), read=read)


def file_reader(path: Path, offset: int, dtype: DTypeLike, shape: tuple[int, ...]) -> RowReader:
    """Reads and does not map, so that a checkpoint's pages never count as this process's memory."""
    row_shape = shape[-1:] if len(shape) > 1 else ()
    row_items = math.prod(row_shape)

    def read(first: int, end: int) -> NDArray[Any]:
        start = offset + first * row_items * np.dtype(dtype).itemsize
        try:
            return np.fromfile(path, dtype, (end - first) * row_items, offset=start).reshape(end - first, *row_shape)
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot read {path} ({error}); download it again") from None

    return read


def from_mxfp4(blocks: SourceTensor, scales: SourceTensor) -> SourceTensor:
    """32 consecutive weights are 16 bytes of `blocks` and one exponent in `scales`. Exponent 255 reads as NaN."""
    if (blocks.dtype, scales.dtype) != ("U8", "U8") or blocks.shape != (*scales.shape, _MXFP4_BLOCK // 2):
        raise ModelError(f"{blocks.label} and {scales.label} are not the blocks and scales of an MXFP4 tensor")
    per_row = scales.shape[-1]

    def read(first: int, end: int) -> NDArray[Any]:
        values = _E2M1_PAIRS.take(blocks.read(first * per_row, end * per_row), axis=0).reshape(-1, _MXFP4_BLOCK)
        with np.errstate(over="ignore"):
            values *= _E8M0[scales.read(first, end).reshape(-1, 1)]
        return values.reshape(end - first, -1)

    return SourceTensor(blocks.label, (*scales.shape[:-1], per_row * _MXFP4_BLOCK), "F32", read)
