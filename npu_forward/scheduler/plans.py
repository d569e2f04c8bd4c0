"""What the router is told, and what it answers. All of it is plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npu_forward.scheduler.costs import CPU, Shape
from npu_forward.scheduler.covers import Cover, RouteSpan
from npu_forward.scheduler.split import WIDE_ROWS

PLAN_LIFE_MS = 250.0


class Routes(NamedTuple):
    """Where launches can go."""

    widths: tuple[int, ...]  # the rows that a launch of each family can carry, narrowest first
    narrow_rows: int  # a forced split walks by this many, which the narrowest family may pad
    has_cpu: bool = False
    has_contexts: bool = False  # whether it costs time to change family
    pays_for_padding: bool = True
    forced_split: bool | None = None

    @property
    def narrow(self) -> int:
        return self.widths[0]

    @property
    def wide(self) -> int:
        """The two-family rule's wide family. A third one that is wider than usual is chosen only by cost."""
        has_extra_wide = len(self.widths) > 2 and self.widths[-1] > WIDE_ROWS
        return self.widths[-2] if has_extra_wide else self.widths[-1]

    @property
    def is_width_fixed(self) -> bool:
        """Whether the two-family rule says which family a chunk takes, whatever the costs are."""
        return self.forced_split is not None or not self.pays_for_padding

    def fill(self, route: int, rows: int) -> int:
        """The rows of the first launch, if all go to this route."""
        if self.forced_split and route in (CPU, self.narrow):
            return min(rows, self.narrow_rows)
        return rows if route == CPU else min(rows, route)

    def on_cpu(self, rows: int) -> Cover:
        return (RouteSpan(CPU, rows, self.fill(CPU, rows)),)

    def relevant(self, rows: int) -> list[int]:
        """The routes that must be measured before there is a choice for this many rows."""
        if not self.is_width_fixed:
            too_narrow = [width for width in self.widths if width < rows]
            families = list(self.widths[: len(too_narrow) + 1])
        elif self.forced_split or rows <= self.narrow:
            families = [self.narrow]
        else:
            families = [self.wide]
        return [CPU, *families] if self.has_cpu else families


class Demand(NamedTuple):
    shape: Shape
    rows: int


class Piece(NamedTuple):
    """One launch. The caller times it, times it `Router.retakes` more times, and gives the times to `Router.record`."""

    route: int
    first: int  # row
    rows: int
    cut: int = 0  # as a span's
    samples: int = 0  # that a probe wants of it
    is_timed: bool = True


class Forgone(NamedTuple):
    """An upload that has not yet earned its time. Both figures are for one matrix."""

    saving_ms: float  # in this pass
    upload_ms: float


@dataclass(slots=True)
class Plan:
    """What a pass does. A demand without a cover goes by the two-family rule, which measures as it goes."""

    expires: float
    covers: dict[Demand, Cover] = field(default_factory=dict)
    probes: dict[Demand, list[Piece]] = field(default_factory=dict)  # to run on one matrix, and then take off
    on_credit: set[Demand] = field(default_factory=set)  # those whose probes only refresh what is known
    forgone: dict[Shape, Forgone] = field(default_factory=dict)

    def is_on_cpu(self, demand: Demand) -> bool:
        """Whether its rows go to the CPU in one piece, so that nothing needs to stop for them."""
        return self.covers.get(demand) == (RouteSpan(CPU, demand.rows, demand.rows),)
