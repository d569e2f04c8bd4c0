"""The launch contract: sums[i, j] = sum over k of activations[i, k] * weights[j, k], in integers, and nothing else.

Integer sums do not depend on order, tiling or padding, so every backend and family gives the same bits.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.launch.weights import PANEL, Weights


@dataclass(frozen=True)
class KernelFamily:
    """Kernels with one row count baked in."""

    rows: int
    physical_rows: int  # what a launch pays for, and the most that it can carry


STANDARD_FAMILIES = (KernelFamily(16, 16), KernelFamily(128, 128))


class Flight(Protocol):
    """A launch that has started. The host is free until it calls `wait`, which it must, and then `collect`.

    Either may raise `LaunchError`.
    """

    @property
    def is_warm(self) -> bool:
        """False if the launch had to upload or first touch its weights, so that its time means nothing."""

    def wait(self) -> None:
        """Until the device has finished."""

    def collect(self) -> None:
        """Put its results in the sums."""


class Backend(Protocol):
    name: str
    families: tuple[KernelFamily, ...]  # narrowest first
    pays_for_padding: bool  # False if a launch costs only what its live rows do
    has_contexts: bool  # True if it costs time to change from one family to another

    def is_resident(self, weights: Weights) -> bool:
        """Whether the weights stay on the device between launches."""

    def cuts(self, weights: Weights) -> tuple[int, ...]:
        """The counts of leading columns that a launch can take without padding, in rising order and short of all."""

    def start(
        self, family: KernelFamily, weights: Weights, activations: NDArray[np.int8], sums: NDArray[np.int32]
    ) -> Flight:
        """Begin to fill `sums` (rows, outputs) from `activations` (rows, inputs), or raise `LaunchError`.

        `sums` may be a view of fewer columns than the weights have, in whole panels. Those are the first ones.
        """

    def release(self, weights: Weights) -> None:
        """Free all that is kept for these weights, such as the device's copy of them."""

    def close(self) -> None: ...


class Accelerator(Backend, Protocol):
    """A backend with its own copy of the weights, which `auto` routes to beside the CPU."""

    resident_bytes: int

    def held_outputs(self, weights: Weights) -> int:
        """How many leading columns are on the device now. `is_resident` is also true while there is room for them."""

    def upload(self, weights: Weights, outputs: int) -> bool:
        """Copy this many leading columns to the device to stay, or return False if there is no room."""


def first_columns(weights: Weights, outputs: int) -> Weights:
    """A view of one matrix's leading columns, in whole panels."""
    return replace(weights, panels=weights.panels[:, : outputs // PANEL], column_sums=weights.column_sums[:, :outputs])


def check_rows(family: KernelFamily, rows: int) -> None:
    if rows > family.physical_rows:
        raise ValueError(f"{rows} rows do not fit a {family.physical_rows}-row launch")
