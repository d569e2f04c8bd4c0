"""How a launch is cut into tasks. A piece of work is one panel of weights against one band of rows.

A group of rows has `TASKS_PER_PANEL` tasks for each panel, however many rows it has. Many rows are cut into bands, and
the pieces go through band by band. A thread then multiplies the rows that its host steps wrote and will read, and they
stay in its own cache.
"""

from typing import NamedTuple

import numpy as np

from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.program.steps import count

TASKS_PER_PANEL = 2
_ROWS_OF_TWO_BANDS = 192


class RowGroups:
    """Which rows of a launch meet which matrix. Python or an earlier step fills it in for each pass."""

    def __init__(self, capacity: int = 1) -> None:
        self.count = count()
        self.table = np.zeros((capacity, 3), np.int64)  # matrix, first row, rows

    def set_rows(self, rows: int) -> None:
        """All rows against the first matrix."""
        self.count[0] = 1 if rows else 0
        self.table[0, 2] = rows


class _Group(NamedTuple):
    matrix: int
    first_row: int
    rows: int
    bands: int


class Band(NamedTuple):
    """Some rows, and the panel that they meet."""

    matrix: int
    panel: int
    first_row: int
    rows: int


@compiled
def pieces_of(task: int, groups: Pointer, panels: int, rows_for_bands: int) -> tuple[_Group, int, int]:
    """A task's group, and the first and the end of its pieces. With one band, every second task has none."""
    index, task = divmod(task, TASKS_PER_PANEL * panels)
    entry = groups + 3 * index
    rows = entry[2]
    bands = 1 if rows < rows_for_bands else 2 * max(rows // _ROWS_OF_TWO_BANDS, 1)
    group = _Group(entry[0], entry[1], rows, bands)
    return group, task * bands // TASKS_PER_PANEL, (task + 1) * bands // TASKS_PER_PANEL


@compiled
def band_of(group: _Group, piece: int, first_panel: int, panels: int) -> Band:
    band, panel = divmod(piece, panels)
    top = group.rows * band // group.bands
    bottom = group.rows * (band + 1) // group.bands
    return Band(group.matrix, first_panel + panel, group.first_row + top, bottom - top)
