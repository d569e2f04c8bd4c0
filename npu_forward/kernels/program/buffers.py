"""Buffers for kernels, and the arithmetic of their sizes."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20
_WORTH_A_HUGE_PAGE = _HUGE_PAGE // 4  # bytes


def ceil_div(size: int, part: int) -> int:
    """How many parts it takes to cover `size`. Kernels can call this too."""
    return (size + part - 1) // part


def round_up(size: int, multiple: int) -> int:
    """The first multiple that is at least `size`. Kernels can call this too."""
    return ceil_div(size, multiple) * multiple


def prefer_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # Linux can be built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """A page-aligned array that takes memory only as it is written."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    size = max(count * np.dtype(dtype).itemsize, 1)
    huge = size >= _WORTH_A_HUGE_PAGE
    try:
        memory = mmap.mmap(-1, round_up(size, _HUGE_PAGE) if huge else size, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(f"the system will not reserve {size >> 20} MB") from None
    if huge:
        prefer_huge_pages(memory)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def give_back(array: NDArray[Any], first: int, end: int) -> None:
    """Free the whole memory pages within these bytes of an array from `zeros`. They read as zeros afterwards."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    memory: mmap.mmap = owner.obj  # the last base is a memoryview of the mapping
    first, end = round_up(first, mmap.PAGESIZE), end // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        memory.madvise(mmap.MADV_DONTNEED, first, end - first)


def padded(values: NDArray[Any], multiple: int, axis: int = -1) -> NDArray[Any]:
    """`values` with zeros appended along `axis`, up to a multiple."""
    missing = round_up(values.shape[axis], multiple) - values.shape[axis]
    if not missing:
        return values
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, missing)
    return np.pad(values, widths)
