"""The launch contract: sums[i, j] = sum over k of activations[i, k] * weights[j, k], in integers, and nothing else.

Integer sums do not depend on order, tiling or padding, so every backend and family gives the same bits.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.launch.weights import Weights


@dataclass(frozen=True)
class KernelFamily:
    """Kernels with one row count baked in."""

    rows: int
    physical_rows: int  # what a launch pays for, and the most that it can carry


STANDARD_FAMILIES = (KernelFamily(16, 16), KernelFamily(128, 128))


class Backend(Protocol):
    name: str
    families: tuple[KernelFamily, ...]  # narrowest first
    pays_for_padding: bool  # False if a launch costs only what its live rows do
    has_contexts: bool  # True if it costs time to change from one family to another

    def is_resident(self, weights: Weights) -> bool:
        """Whether the weights stay on the device between launches."""

    def launch(
        self, family: KernelFamily, weights: Weights, activations: NDArray[np.int8], sums: NDArray[np.int32]
    ) -> bool:
        """Fill `sums` (rows, outputs) from `activations` (rows, inputs), or raise `LaunchError`.

        Returns False if the launch had to upload or first touch its weights, so that its time means nothing.
        """

    def release(self, weights: Weights) -> None:
        """Free all that is kept for these weights, such as the device's copy of them."""

    def close(self) -> None: ...


class Accelerator(Backend, Protocol):
    """A backend with its own copy of the weights, which `auto` routes to beside the CPU."""

    resident_bytes: int
    faults: int

    def holds(self, weights: Weights) -> bool:
        """Whether the weights are on the device now. `is_resident` is also true while there is room for them."""

    def upload(self, weights: Weights) -> bool:
        """Copy the weights to the device to stay, or return False if there is no room."""
