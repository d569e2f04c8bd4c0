"""The weight types. The importer, the kernels and the NPU's upload all go by these descriptions.

To add a type of 4, 5 or 6 bits, add its name to `WeightType` and its levels to `FORMATS`.
"""

from dataclasses import dataclass
from typing import Literal

BYTE_LIMIT = 127  # no weight or activation is -128, so every one can be negated
MAX_INPUTS = 65_536  # 255 * 127 * MAX_INPUTS fits int32, so sums are exact with offset bytes too

WeightType = Literal["int8", "int6", "int5", "int4"]
WeightChoice = Literal["auto", WeightType]


@dataclass(frozen=True)
class WeightFormat:
    """What a projection's stored weights mean, and how large the activations that meet them may be."""

    # The int8 weight that each code stands for: 16, 32 or 64 of them. Without levels, the weights are stored as bytes.
    levels: tuple[int, ...] | None = None
    activation_limit: int = BYTE_LIMIT

    # The rest is for the importer.
    deviation: float | None = None  # of the Gaussian that the levels fit best
    widest_feedback: int = 2048  # inputs. Error feedback costs the square of that, and narrow types gain more by it.
    calibration_passages: int = 24
    head: WeightType = "int8"  # the output head is the most sensitive matrix of a small model

    @property
    def bits(self) -> int:
        """Of one stored weight."""
        return 8 if self.levels is None else (len(self.levels) - 1).bit_length()

    @property
    def weight_limit(self) -> int:
        return BYTE_LIMIT if self.levels is None else max(map(abs, self.levels))

    @property
    def has_headroom(self) -> bool:
        """Whether an activation plus a weight always fits a byte, which the faster dot products need."""
        return self.activation_limit + self.weight_limit <= BYTE_LIMIT


# Rotation makes every channel's weights Gaussian. Each set of levels has the least squared error on a Gaussian, of all
# sets of integers that leave room for the activations.
_INT6_LEVELS = (-40, -36, -33, -31, -29, *range(-27, 26), 27, 29, 31, 33, 36, 40)
_INT5_LEVELS = (-23, -19, -16, -14, -12, *range(-10, 12), 13, 15, 17, 20, 24)
_INT4_LEVELS = (-29, -22, -17, -13, -10, -7, -4, -1, 2, 5, 8, 11, 14, 18, 23, 30)

INT8 = WeightFormat()
FORMATS: dict[WeightType, WeightFormat] = {  # the widest first
    "int8": INT8,
    "int6": WeightFormat(_INT6_LEVELS, activation_limit=87, deviation=11.52, widest_feedback=4096),
    "int5": WeightFormat(_INT5_LEVELS, activation_limit=103, deviation=7.38, widest_feedback=4096, head="int6"),
    "int4": WeightFormat(
        _INT4_LEVELS,
        activation_limit=97,
        deviation=10.89,
        widest_feedback=MAX_INPUTS,
        calibration_passages=64,
        head="int6",
    ),
}
