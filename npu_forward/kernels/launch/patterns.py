"""Patterns: the ways to multiply one block of inputs by narrow weights. All of them give the same sums.

A dot-product instruction takes one unsigned operand and one signed. Here the unsigned one is the weights, each raised
by an offset. A pattern has a letter for each way in which it takes the block's next groups:

    ALONE    one group:   (w + offset) . x
    PAIR     two groups:  (xa + wb + offset) . (xb + wa), which is Winograd's inner product
    TWO      two groups as ALONE, added up in 16 bits first, which saves AVX2 a multiplication
    SIGNED   one group, by AVX2's sign trick and with no offset

A pair costs two byte additions and one dot product instead of two, and Zen has more pipes for additions. PAIR and TWO
need headroom: an activation plus a weight must fit a signed byte.

Each way gives the wanted sum plus a term that depends on the row alone, and for a pair another that depends on the
column alone. The kernel takes them off. Sums may wrap on the way, since the result itself fits int32.
"""

from collections.abc import Iterator
from typing import NamedTuple

from npu_forward.kernels.launch.weights import GROUP
from npu_forward.kernels.vector.dots import FORM
from npu_forward.weight_formats import WeightFormat

BLOCK = 64  # inputs
BLOCK_GROUPS = BLOCK // GROUP
ALONE, PAIR, TWO, SIGNED = "A", "P", "T", "S"

PLAIN = ALONE * BLOCK_GROUPS
PAIRED = (PAIR + ALONE) * 5 + ALONE  # 11 dot products for two pipes, and 10 additions for the other two


class Scheme(NamedTuple):
    """What a kernel for narrow weights is compiled for."""

    bits: int
    pattern: str

    def moves(self) -> Iterator[tuple[str, range]]:
        """Each letter of the pattern, with the groups of a block that it takes."""
        first = 0
        for letter in self.pattern:
            end = first + (2 if letter in (PAIR, TWO) else 1)
            yield letter, range(first, end)
            first = end


def plain_pattern(weight_format: WeightFormat) -> str:
    """The pattern without pairs."""
    if FORM != "avx2":
        return PLAIN
    return TWO * (BLOCK_GROUPS // 2) if weight_format.has_headroom else SIGNED * BLOCK_GROUPS


def can_pair(weight_format: WeightFormat) -> bool:
    return FORM == "avx512-vnni" and weight_format.has_headroom


def weight_offset(weight_format: WeightFormat) -> int:
    """What makes the weights unsigned, if this form needs that.

    AVX2 gets the least that will do. Four products then stay within 4 * (2 * 63) * 64, which fits 16 bits.
    """
    if FORM == "avx512-vnni":
        return 128
    if FORM == "avx2" and weight_format.has_headroom:
        return weight_format.weight_limit
    return 0
