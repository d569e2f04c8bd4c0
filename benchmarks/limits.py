"""The machine's own limits: how fast its threads read memory, and multiply int8 that never leaves the core."""

import time

import numpy as np

from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.program.steps import Program, Step
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.vector.dots import HAS_WIDE_REGISTERS, accumulate, tile_of
from npu_forward.kernels.vector.memory import load, load_wide, pointer_to, prefetch, store, store_rows

_PIECE = 1 << 18  # int32 that one task reads
_ROWS, _COLUMNS = (6, 64) if HAS_WIDE_REGISTERS else (4, 16)
_TILE_BYTES = 4 * _COLUMNS
_STEPS, _ROUNDS = 64, 256


@compiled
def read_piece(task: int, scratch: Pointer, memory: Pointer, ahead: int) -> None:
    piece = memory + task * _PIECE
    total = load(piece)
    for at in range(0, _PIECE, 16):
        prefetch(piece + at + ahead)
        total += load(piece + at)
    store(pointer_to(np.int32, scratch), total)


@compiled
def multiply_in_cache(_task: int, scratch: Pointer, operands: Pointer) -> None:
    sums = pointer_to(np.int32, scratch)
    tile = tile_of(_ROWS, load_wide(sums, _COLUMNS))
    for _ in range(_ROUNDS):
        for step in range(_STEPS):
            tile = accumulate(tile, operands + 4 * step, 256, load_wide(operands + step * _TILE_BYTES, _TILE_BYTES))
    store_rows(sums, _COLUMNS, tile)


def _best_seconds(team: Team, step: Step) -> float:
    program, times = Program([step]), []
    for _ in range(4):
        started = time.perf_counter()
        team.run(program)
        times.append(time.perf_counter() - started)
    return min(times)


def measure_limits(threads: int) -> dict[str, float]:
    team, memory = Team(threads), zeros((1024, _PIECE), np.int32)
    memory[:] = 1
    reads = [Step(read_piece, memory, ahead, times=len(memory)) for ahead in (0, 512, 1024, 4096)]
    operands = zeros(_STEPS * _TILE_BYTES, np.int8)
    operands[:] = np.random.default_rng(0).integers(-127, 128, len(operands))
    tasks = 256 * threads
    operations = 2 * tasks * _ROUNDS * _STEPS * _ROWS * _TILE_BYTES
    return {
        "bytes_per_second": memory.nbytes / min(_best_seconds(team, step) for step in reads),
        "operations_per_second": operations / _best_seconds(team, Step(multiply_in_cache, operands, times=tasks)),
    }
