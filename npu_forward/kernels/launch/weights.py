"""A projection's integer weights, in the one order that every vector form reads.

A matrix is cut into panels of `PANEL` output channels, and a panel into stripes of `STRIPE` bytes. A stripe of int8
weights holds one group of `GROUP` inputs for every channel of the panel.

Narrower weights are codes. Eight consecutive groups take as many stripes as a code has bits:

    stripes 0 to 3   the low four bits: of an even group in each byte's low nibble, and of the next in its high nibble
    the others       the remaining one or two bits of each group in turn, from the lowest bit of a byte upwards
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from npu_forward.weight_formats import INT8, WeightFormat

PANEL = 64  # output channels side by side. Inputs and outputs are both padded to a multiple of it.
GROUP = 4  # consecutive inputs that one lane multiplies at once
STRIPE = PANEL * GROUP
PACKED_GROUPS = 8
NIBBLE = 4  # bits


@dataclass(frozen=True, eq=False)
class Weights:
    """One matrix, or a layer's experts, which share their shape. Compared and hashed by identity."""

    name: str  # "layers.3.attn_qkv"; the part after the last dot is the projection's role
    panels: NDArray[np.int8]  # (matrices, outputs / PANEL, stripes, PANEL, GROUP)
    column_sums: NDArray[np.int32]  # (matrices, outputs): each channel's weights, added up
    format: WeightFormat = INT8

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def bits(self) -> int:
        """Of one stored weight."""
        return self.format.bits

    @cached_property
    def outputs(self) -> int:
        return int(self.panels.shape[1]) * PANEL

    @cached_property
    def inputs(self) -> int:
        return int(self.panels.shape[2]) // self.bits * PACKED_GROUPS * GROUP

    @cached_property
    def matrices(self) -> tuple["Weights", ...]:
        """Each matrix as weights of its own, which is what a backend launches."""
        if len(self.panels) == 1:
            return (self,)
        pairs = zip(self.panels, self.column_sums, strict=True)
        return tuple(Weights(self.name, panels[None], sums[None], self.format) for panels, sums in pairs)

    def untiled(self) -> NDArray[np.int8]:
        """The first matrix as int8 (outputs, inputs)."""
        panels = self.panels[0]
        if self.format.levels is not None:
            panels = levels_of(_unpacked(panels, self.bits), self.format.levels)
        words = panels.view(np.int32)[..., 0]  # a group moves as one word
        by_channel = np.ascontiguousarray(words.transpose(0, 2, 1))
        return np.reshape(by_channel.view(np.int8), (self.outputs, self.inputs))


def stripe_count(inputs: int, bits: int) -> int:
    """Of one panel."""
    return inputs // (PACKED_GROUPS * GROUP) * bits


def low_bits_place(group: int) -> tuple[int, int]:
    """The stripe that holds the low nibble of one of eight packed groups, and its lowest bit within a byte."""
    return divmod(group * NIBBLE, 8)


def high_bits_place(group: int, bits: int) -> tuple[int, int]:
    """The same for the rest of its code."""
    return divmod(PACKED_GROUPS * NIBBLE + group * (bits - NIBBLE), 8)


def levels_of(codes: NDArray[np.uint8], levels: tuple[int, ...]) -> NDArray[np.int8]:
    """levels[codes]. NumPy's own indexing would first widen every code to eight bytes."""
    table = np.array(levels, np.int8).tobytes().ljust(256)
    return np.frombuffer(bytearray(codes.data).translate(table), np.int8).reshape(codes.shape)


def tiled(matrix: NDArray[np.int8]) -> NDArray[np.int8]:
    """The panels of an int8 (outputs, inputs) matrix."""
    groups = matrix.view(np.int32).reshape(len(matrix) // PANEL, PANEL, -1)
    return np.ascontiguousarray(groups.transpose(0, 2, 1))[..., None].view(np.int8)


def tiled_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.int8]:
    """The panels of an (outputs, inputs) matrix of codes."""
    groups = tiled(codes.view(np.int8)).view(np.uint8).reshape(-1, PACKED_GROUPS, STRIPE)
    stripes = np.zeros((len(groups), bits, STRIPE), np.uint8)
    for group in range(PACKED_GROUPS):
        stripe, shift = low_bits_place(group)
        stripes[:, stripe] |= (groups[:, group] & 15) << shift
        if bits > NIBBLE:
            stripe, shift = high_bits_place(group, bits)
            stripes[:, stripe] |= (groups[:, group] >> NIBBLE) << shift
    return stripes.view(np.int8).reshape(len(codes) // PANEL, -1, PANEL, GROUP)


def _unpacked(panels: NDArray[np.int8], bits: int) -> NDArray[np.uint8]:
    """Panels of packed codes, as panels with a byte for each code."""
    stripes = panels.view(np.uint8).reshape(-1, bits, STRIPE)
    groups = np.empty((len(stripes), PACKED_GROUPS, STRIPE), np.uint8)
    for group in range(PACKED_GROUPS):
        stripe, shift = low_bits_place(group)
        groups[:, group] = (stripes[:, stripe] >> shift) & 15
        if bits > NIBBLE:
            stripe, shift = high_bits_place(group, bits)
            high_bits = (stripes[:, stripe] >> shift) % (1 << (bits - NIBBLE))
            groups[:, group] |= high_bits << NIBBLE
    return groups.reshape(len(panels), -1, PANEL, GROUP)
