"""What launches have cost, in milliseconds.

A route is named by the rows that one launch of its kernel family can carry, or is `CPU`. Time is the sum of the
passes' durations, so it stands still while the process is idle.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from statistics import median_low
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field

CPU = 0
COPYING = -1  # not a route, but costed like one: the host's work to send a launch's rows and fetch its sums
SAMPLES = 3  # that it takes to trust a cost
STALE_MS = 2000.0  # a cost this old is worth measuring again, and then starts afresh
_NEW_SAMPLE_WEIGHT = 0.25
_MOST_RISE = 3.0  # a sample counts as at most this many times the average: it may have lost its core
SURPRISE = 1.5  # a sample that is this many times its estimate, or that many times less, is more than noise
_MOST_ASSUMED = 6.0  # times its fastest measurement, that an estimate is raised to without a new one
_REPORTED_SWITCH_MS = 2.5
_GUESSED_UPLOAD_MS_PER_MB = 1.0
_RECENT = 9  # switches and uploads that are remembered

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]  # checked when saved costs are read


class Shape(NamedTuple):
    inputs: int
    outputs: int
    bits: int = 8  # of a stored weight, which the CPU's cost depends on

    @property
    def megabytes(self) -> float:
        return self.inputs * self.outputs / 1e6


_ShapeKey = Annotated[Shape, BeforeValidator(lambda key: key.split(",") if isinstance(key, str) else key)]  # in JSON


@dataclass(slots=True)
class Estimate:
    """The cost of a launch of about `rows` rows."""

    rows: Annotated[float, Field(ge=1, allow_inf_nan=False)]
    ms: Amount = 0.0
    when: Amount = 0.0
    samples: list[Amount] = field(default_factory=list)
    fastest: Amount = 0.0  # the least time for each row that was ever measured, or 0

    def move_to(self, ms: float) -> bool:
        """Change the cost without a measurement, but keep it near those that there have been.

        Returns False if none of them is anywhere near as fast.
        """
        least = self.fastest * self.rows
        if not (least and self.ms):
            return False
        most = max(self.ms, _MOST_ASSUMED * least)
        factor = min(max(ms, least), most) / self.ms
        self.ms *= factor
        self.samples = [sample * factor for sample in self.samples]
        return ms * SURPRISE >= least

    def average_in(self, rows: int, ms: float) -> None:
        """An exponential moving average, which starts from the median of three so that a start-up does not count."""
        if len(self.samples) < SAMPLES:
            self.samples.append(ms / rows)
            self.rows, self.ms = rows, rows * median_low(self.samples)
        else:
            self.rows += _NEW_SAMPLE_WEIGHT * (rows - self.rows)
            self.ms += _NEW_SAMPLE_WEIGHT * (min(ms, _MOST_RISE * self.ms) - self.ms)

    def keep_least(self, ms: float) -> None:
        """The least of the last three. A split stops the sampling, so a start-up or noise must not count."""
        self.samples = [*self.samples, ms][-SAMPLES:]
        self.ms = min(self.samples)


@dataclass(slots=True)
class LaunchCosts:
    """One projection shape's costs.

    The CPU and the narrowest family keep an average for each fill, because decode's one-row launches can be much
    cheaper than full ones. A fill is a power of two and the rows up to the next, or a full launch.
    """

    narrow_width: int
    routes: dict[int, dict[int, Estimate]] = field(default_factory=dict)  # by route, then by fill

    def record(self, route: int, rows: int, ms: float, now: float = 0.0) -> None:
        estimate = self.estimate(route, rows)
        fastest = self._per_row(route, rows, ms)
        if estimate and estimate.fastest:
            fastest = min(fastest, estimate.fastest)
        if self._is_wide(route):
            estimate = estimate or Estimate(route)
            estimate.keep_least(ms)
        else:
            estimate = estimate or Estimate(rows)
            if now - estimate.when > STALE_MS:
                estimate.samples = []
            estimate.average_in(rows, ms)
        estimate.when, estimate.fastest = now, fastest
        self.routes.setdefault(route, {})[self._fill(route, rows)] = estimate

    def cost(self, route: int, rows: int, typical: bool = False) -> float | None:
        """Of one launch, or None if nothing like it has been measured.

        The least of three samples flatters a wide family against an average, so `typical` takes their median.
        """
        fills = self.routes.get(route)
        if not fills:
            return None
        if route in (CPU, COPYING):
            return _interpolate(sorted((each.rows, each.ms) for each in fills.values()), rows)
        wanted = self._fill(route, rows)
        full_enough = [fill for fill in fills if fill >= wanted]  # a fuller launch costs no less
        if not full_enough:
            return None
        estimate = fills[min(full_enough)]
        if not self._is_wide(route):
            return estimate.ms
        if len(estimate.samples) < SAMPLES:
            return None
        return median_low(estimate.samples) if typical else estimate.ms

    def age(self, route: int, rows: int, now: float) -> float:
        """Time since a launch of this fill was measured. One that never was is older than any other."""
        estimate = self.estimate(route, rows)
        return now - estimate.when if estimate else now + 2 * STALE_MS

    def estimate(self, route: int, rows: int) -> Estimate | None:
        return self.routes.get(route, {}).get(self._fill(route, rows))

    def _is_wide(self, route: int) -> bool:
        return route > self.narrow_width

    def _per_row(self, route: int, rows: int, ms: float) -> float:
        return ms / (route if self._is_wide(route) else rows)  # a wide launch pays for all of its rows

    def _fill(self, route: int, rows: int) -> int:
        if self._is_wide(route) or rows == route:
            return route
        return 1 << (rows.bit_length() - 1)  # the power of two at or below


def _interpolate(points: list[tuple[float, float]], rows: int) -> float | None:
    """Between measured (rows, ms), and up to a factor of two beyond them, where it errs on the dear side."""
    above = bisect_left(points, (rows, 0.0))
    if above == 0:
        fewest_rows, ms = points[0]
        return ms if 2 * rows >= fewest_rows else None
    low_rows, low_ms = points[above - 1]
    if above == len(points):
        return low_ms * rows / low_rows if rows <= 2 * low_rows else None
    high_rows, high_ms = points[above]
    return low_ms + (high_ms - low_ms) * (rows - low_rows) / (high_rows - low_rows)


@dataclass(slots=True)
class CostBook:
    """All that a router has learnt, which is what a later process starts from."""

    shapes: dict[_ShapeKey, LaunchCosts] = field(default_factory=dict)  # of each route on its own
    sides: dict[_ShapeKey, LaunchCosts] = field(default_factory=dict)  # of each side of a shared launch
    switches: list[Amount] = field(default_factory=list)  # what the last changes of hardware context added
    uploads: list[Amount] = field(default_factory=list)  # ms per megabyte
    now: Amount = 0.0
    probe_credit: Annotated[float, Field(allow_inf_nan=False)] = 0.0  # time that re-probes may still take

    @property
    def switch_ms(self) -> float:
        return median_low(self.switches) if self.switches else _REPORTED_SWITCH_MS

    def upload_ms(self, shape: Shape) -> float:
        return shape.megabytes * (median_low(self.uploads) if self.uploads else _GUESSED_UPLOAD_MS_PER_MB)

    def record_switch(self, ms: float) -> None:
        self.switches = [*self.switches, max(ms, 0.0)][-_RECENT:]

    def record_upload(self, shape: Shape, ms: float) -> None:
        self.uploads = [*self.uploads, ms / shape.megabytes][-_RECENT:]
