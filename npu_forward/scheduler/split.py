"""The two-family rule: one wide launch, or several narrow ones."""

import math
from enum import Enum
from typing import NamedTuple

from npu_forward.scheduler.costs import LaunchCosts

WIDE_ROWS = 128  # of the usual wide family
MARGIN = 0.9  # a split must save a tenth


class Reason(Enum):
    NO_CHOICE = "there is no choice"
    FORCED = "NPU_PREFILL_SPLIT says so"
    NOT_RESIDENT = "the weights are not resident"
    LIVE_ROWS = "the backend pays only for live rows"
    UNMEASURED = "the wide launch is unmeasured"
    PROBE = "the narrow launch is unmeasured"
    LEVEL = "the costs are level"
    WIDE_CHEAPER = "wide is cheaper"
    NARROW_CHEAPER = "narrow is cheaper"


class Widths(NamedTuple):
    """The rows that one launch can carry. With a single family the two are equal."""

    narrow: int
    wide: int


class Decision(NamedTuple):
    rows: int
    split: bool  # whether the rows go as narrow launches
    reason: Reason


def decide(
    rows: int,
    widths: Widths,
    costs: LaunchCosts,
    *,
    forced: bool | None = None,
    resident: bool = True,
    pays_for_padding: bool = True,
) -> Decision:
    """For a chunk of at most `widths.wide` rows."""
    if rows <= widths.narrow:
        return Decision(rows, True, Reason.NO_CHOICE)
    if not resident:
        return Decision(rows, False, Reason.NOT_RESIDENT)
    if forced is not None:
        return Decision(rows, forced, Reason.FORCED)
    if not pays_for_padding:
        return Decision(rows, False, Reason.LIVE_ROWS)
    narrow, wide = costs.cost(widths.narrow, widths.narrow), costs.cost(widths.wide, rows)
    if wide is None:
        return Decision(rows, False, Reason.UNMEASURED)
    if narrow is None:
        return Decision(rows, True, Reason.PROBE)
    total = math.ceil(rows / widths.narrow) * narrow
    if total < MARGIN * wide:
        return Decision(rows, True, Reason.NARROW_CHEAPER)
    return Decision(rows, False, Reason.LEVEL if total <= wide else Reason.WIDE_CHEAPER)


def blocks(rows: int, width: int) -> list[int]:
    """`rows` as whole blocks of `width`, then the remainder."""
    return [min(width, rows - first) for first in range(0, rows, width)]
