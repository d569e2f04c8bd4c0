"""The launch on CPU cores, as a step."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.launch import narrow, wide
from npu_forward.kernels.launch.pattern_choice import fastest_pattern
from npu_forward.kernels.launch.tasks import TASKS_PER_PANEL, RowGroups
from npu_forward.kernels.launch.weights import PANEL, Weights
from npu_forward.kernels.program.steps import Step

__all__ = ["Launch", "RowGroups"]


class Launch(Step):
    """A projection's step in a program. The CPU walks through it; for a device, the walk stops around it."""

    def __init__(
        self,
        weights: Weights,
        activations: NDArray[np.int8],
        sums: NDArray[np.int32],
        groups: RowGroups,
        first_output: int = 0,
        pattern: str | None = None,
    ) -> None:
        """The columns of `sums` before `first_output`, a multiple of `PANEL`, are left for a device to fill.

        Activations must lie within the limit of the weights' format. `pattern` replaces the fastest one.
        """
        if (activations.shape[1], sums.shape[1]) != (weights.inputs, weights.outputs):
            raise ValueError(f"buffers do not have the shape of {weights.name}")
        self.weights, self.activations, self.sums, self.groups = weights, activations, sums, groups
        first_panel = first_output // PANEL
        kernel: Callable[..., None]
        arguments: wide.WideArguments | narrow.NarrowArguments
        if weights.format.levels is None:
            kernel = wide.multiply
            arguments = wide.WideArguments(
                activations, weights.panels, weights.column_sums, sums, weights.inputs, weights.outputs, first_panel
            )
        else:
            kernel = narrow.multiply_narrow
            pattern = pattern or fastest_pattern(weights.format)
            arguments = narrow.arguments_for(weights, activations, sums, first_panel, pattern)
        super().__init__(
            kernel,
            groups.table,
            arguments,
            over=groups.count,
            times=TASKS_PER_PANEL * (weights.outputs // PANEL - first_panel),
            streams=weights.panels[0, first_panel:] if len(weights.panels) == 1 else None,
        )
