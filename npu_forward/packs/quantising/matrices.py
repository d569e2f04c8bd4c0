"""The float32 linear algebra of an import, in place and in fixed blocks.

Each block is one single-threaded BLAS call, so the result does not depend on the number of cores. BLAS's own threads
also spin, which makes small products a hundred times slower on a busy machine.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from npu_forward.machine import usable_cores

Matrix = NDArray[np.float32]
_BLOCK = 256
_controller = functools.cache(ThreadpoolController)


def _blocks(size: int, step: int = _BLOCK) -> list[slice]:
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


def _run_blocks(pool: ThreadPoolExecutor, work: Callable[[slice], None], blocks: list[slice]) -> None:
    if len(blocks) == 1:
        work(blocks[0])
    else:
        list(pool.map(work, blocks))


@contextmanager
def _workers() -> Iterator[ThreadPoolExecutor]:
    """A thread for each core, while BLAS is kept to one thread in each."""
    with _controller().limit(limits=1, user_api="blas"), ThreadPoolExecutor(usable_cores()) as pool:
        yield pool


def gram(rows: Matrix) -> Matrix:
    """rows.T @ rows"""
    product = np.empty((rows.shape[1],) * 2, np.float32)

    def fill(band: slice) -> None:
        product[band, : band.stop] = rows[:, band].T @ rows[:, : band.stop]
        product[: band.start, band] = product[band, : band.start].T

    with _workers() as pool:
        _run_blocks(pool, fill, _blocks(len(product))[::-1])  # the largest first
    return product


def transpose(matrix: Matrix) -> Matrix:
    """In place, for a square matrix."""
    blocks = _blocks(len(matrix))
    for index, rows in enumerate(blocks):
        for columns in blocks[: index + 1]:
            below, above = matrix[rows, columns].copy(), matrix[columns, rows].copy()
            matrix[rows, columns], matrix[columns, rows] = above.T, below.T
    return matrix


def unit_lower_factor(matrix: Matrix) -> Matrix:
    """Overwrites a positive definite matrix, up to its diagonal, by the F for which it is F.T @ D @ F with D diagonal.

    NumPy's own factorisation would take several float64 copies of what can be over a gigabyte.
    """

    def eliminate(band: slice, inverse: Matrix | None, columns: slice) -> None:
        matrix[band, columns] -= matrix[band.stop :, band].T @ matrix[band.stop :, columns]
        if inverse is not None:
            matrix[band, columns] = inverse @ matrix[band, columns]

    with _workers() as pool:
        for band in _blocks(len(matrix))[::-1]:
            eliminate(band, None, band)
            # Cholesky on the reversed block gives the upper triangle U for which the block is U @ U.T.
            reversed_block = matrix[band, band][::-1, ::-1].astype(np.float64)
            upper = np.linalg.cholesky(reversed_block)[::-1, ::-1]
            matrix[band, band] = upper.T
            inverse = np.linalg.inv(upper).astype(np.float32)
            _run_blocks(pool, functools.partial(eliminate, band, inverse), _blocks(band.start, 4 * _BLOCK))
    matrix /= matrix.diagonal().copy()[:, None]
    return matrix
