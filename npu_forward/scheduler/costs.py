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
SAMPLES = 3  # that it takes to trust a cost
STALE_MS = 2000.0  # a cost this old is worth measuring again, and then starts afresh
_NEW_SAMPLE_WEIGHT = 0.25
_MOST_RISE = 3.0  # a sample counts as at most this many times the average: it may have lost its core
_CLEAR_FALL = 0.6  # noise makes launches slower, never this much faster
_REPORTED_SWITCH_MS = 2.5
_GUESSED_UPLOAD_MS_PER_MB = 1.0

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

    def assume_faster(self, factor: float) -> None:
        """Lower the cost without a measurement, but never below the fastest one that there has been."""
        if self.fastest and self.ms:
            factor = min(max(factor, self.fastest * self.rows / self.ms), 1.0)
            self.ms *= factor
            self.samples = [sample * factor for sample in self.samples]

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
        self.samples = [*self.samples[1 - SAMPLES :], ms]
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
        fills, fill = self.routes.setdefault(route, {}), self._fill(route, rows)
        estimate = fills.get(fill)
        per_row = self._per_row(route, rows, ms)
        fastest = min(estimate.fastest or per_row, per_row) if estimate else per_row
        if route > self.narrow_width:
            estimate = estimate or Estimate(route)
            estimate.keep_least(ms)
        else:
            if estimate is None or now - estimate.when > STALE_MS:
                estimate = Estimate(rows)
            estimate.average_in(rows, ms)
        estimate.when, estimate.fastest = now, fastest
        fills[fill] = estimate

    def cost(self, route: int, rows: int, typical: bool = False) -> float | None:
        """Of one launch, or None if nothing like it has been measured.

        The least of three samples flatters a wide family against an average, so `typical` takes their median.
        """
        fills = self.routes.get(route)
        if not fills:
            return None
        if route == CPU:
            return _interpolate(sorted((each.rows, each.ms) for each in fills.values()), rows)
        fill = self._fill(route, rows)
        estimate = fills.get(fill) or fills.get(min((fuller for fuller in fills if fuller > fill), default=0))
        if estimate is None or (route > self.narrow_width and len(estimate.samples) < SAMPLES):
            return None
        return median_low(estimate.samples) if typical and route > self.narrow_width else estimate.ms

    def fall(self, route: int, rows: int, ms: float, now: float) -> float:
        """The factor by which a new sample undercuts a stale, trusted cost, or 1."""
        estimate = self.routes.get(route, {}).get(self._fill(route, rows))
        if estimate is None or now - estimate.when <= STALE_MS or len(estimate.samples) < SAMPLES:
            return 1.0
        expected = estimate.ms if route != CPU else estimate.ms * min(rows / estimate.rows, 1)
        return ms / expected if ms < _CLEAR_FALL * expected else 1.0

    def beats_its_record(self, route: int, rows: int, ms: float) -> bool:
        """Whether a sample is clearly faster than any before it of this fill, which must have been measured."""
        return self._per_row(route, rows, ms) < _CLEAR_FALL * self.routes[route][self._fill(route, rows)].fastest

    def age(self, route: int, rows: int, now: float) -> float:
        """Time since a launch of this fill was measured. One that never was is older than any other."""
        estimate = self.routes.get(route, {}).get(self._fill(route, rows))
        return now - estimate.when if estimate else now + 2 * STALE_MS

    def _per_row(self, route: int, rows: int, ms: float) -> float:
        return ms / (route if route > self.narrow_width else rows)  # a wide launch pays for all of its rows

    def _fill(self, route: int, rows: int) -> int:
        return route if route > self.narrow_width or rows == route else 1 << (rows.bit_length() - 1)


def _interpolate(points: list[tuple[float, float]], rows: int) -> float | None:
    """Between measured (rows, ms), and up to a factor of two beyond them, where it errs on the dear side."""
    above = bisect_left(points, (rows, 0.0))
    if above == 0:
        return points[0][1] if 2 * rows >= points[0][0] else None
    low_rows, low_ms = points[above - 1]
    if above == len(points):
        return low_ms * rows / low_rows if rows <= 2 * low_rows else None
    high_rows, high_ms = points[above]
    return low_ms + (high_ms - low_ms) * (rows - low_rows) / (high_rows - low_rows)


@dataclass(slots=True)
class CostBook:
    """All that a router has learnt, which is what a later process starts from."""

    shapes: dict[_ShapeKey, LaunchCosts] = field(default_factory=dict)
    switches: list[Amount] = field(default_factory=list)  # what the last changes of hardware context added
    uploads: list[Amount] = field(default_factory=list)  # ms per megabyte
    now: Amount = 0.0
    probe_credit: Annotated[float, Field(allow_inf_nan=False)] = 0.0  # time that re-probes may still take

    @property
    def switch_ms(self) -> float:
        return median_low(self.switches) if self.switches else _REPORTED_SWITCH_MS

    def upload_ms(self, shape: Shape) -> float:
        return shape.megabytes * (median_low(self.uploads) if self.uploads else _GUESSED_UPLOAD_MS_PER_MB)

    def record(self, costs: LaunchCosts, route: int, rows: int, ms: float) -> None:
        """When one shape gets much faster on a route, assume that the others did too.

        If it is back to a speed that it has had before, so are they. If it has never been this fast, nothing that was
        measured says how fast they are, so their old costs are dropped and they are measured again.
        """
        if (factor := costs.fall(route, rows, ms, self.now)) < 1:
            is_new_speed = costs.beats_its_record(route, rows, ms)
            for each in self.shapes.values():
                fills = each.routes.get(route, {})
                for fill in [fill for fill, estimate in fills.items() if self.now - estimate.when > STALE_MS]:
                    if is_new_speed:
                        del fills[fill]
                    else:
                        fills[fill].assume_faster(factor)
        costs.record(route, rows, ms, self.now)

    def record_switch(self, ms: float) -> None:
        self.switches = [*self.switches[-8:], max(ms, 0.0)]

    def record_upload(self, shape: Shape, ms: float) -> None:
        self.uploads = [*self.uploads[-8:], ms / shape.megabytes]
