"""A projection's integer weights, in the one order that every vector form reads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

PANEL = 64  # output channels side by side. Inputs and outputs are both padded to a multiple of it.
GROUP = 4  # consecutive inputs that one lane multiplies at once
MAX_INPUTS = 65_536  # 255 * 127 * MAX_INPUTS fits int32, so sums are exact with offset bytes too


@dataclass(frozen=True, eq=False)
class Weights:
    """One matrix, or a layer's experts, which share their shape. Compared and hashed by identity."""

    name: str  # "layers.3.attn_qkv"; the part after the last dot is the projection's role
    # int8 (matrices, outputs / PANEL, inputs / GROUP, PANEL, GROUP), in [-127, 127]. With `levels` the third axis
    # is half as long: a byte's low nibble is the code for an even group, and its high nibble for the next one.
    panels: NDArray[np.int8]
    column_sums: NDArray[np.int32]  # (matrices, outputs): each channel's weights, added up
    levels: NDArray[np.int8] | None = None  # (16,): the int8 weight that each 4-bit code stands for

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def bits(self) -> int:
        """Of one stored weight."""
        return 8 if self.levels is None else 4

    @cached_property
    def outputs(self) -> int:
        return int(self.panels.shape[1]) * PANEL

    @cached_property
    def inputs(self) -> int:
        return int(self.panels.shape[2]) * GROUP * (1 if self.levels is None else 2)

    @cached_property
    def matrices(self) -> tuple["Weights", ...]:
        """Each matrix as weights of its own, which is what a backend launches."""
        if len(self.panels) == 1:
            return (self,)
        pairs = zip(self.panels, self.column_sums, strict=True)
        return tuple(Weights(self.name, panels[None], sums[None], self.levels) for panels, sums in pairs)

    def untiled(self) -> NDArray[np.int8]:
        """The first matrix as int8 (outputs, inputs)."""
        words = self.panels[0].view(np.int32)[..., 0]  # a group moves as one word
        groups = np.ascontiguousarray(words.transpose(0, 2, 1))[..., None].view(np.int8)
        if self.levels is not None:
            codes = groups.view(np.uint8)
            groups = self.levels[np.stack([codes & 15, codes >> 4], axis=3)]
        return np.reshape(groups, (self.outputs, self.inputs))


def tiled(matrix: NDArray[np.int8]) -> NDArray[np.int8]:
    """The panels of an int8 (outputs, inputs) matrix."""
    groups = matrix.view(np.int32).reshape(len(matrix) // PANEL, PANEL, -1)
    return np.ascontiguousarray(groups.transpose(0, 2, 1))[..., None].view(np.int8)


def tiled_codes(codes: NDArray[np.int8]) -> NDArray[np.int8]:
    """The panels of an (outputs, inputs) matrix of codes from 0 to 15."""
    groups = tiled(codes)
    return groups[:, 0::2] | (groups[:, 1::2] << 4)
