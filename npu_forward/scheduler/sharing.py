"""The cost of a launch whose output columns are divided between a device and the CPU, which run at the same time.

The host sends the rows, starts the device on the first `cut` columns, multiplies the others, waits, and fetches the
device's sums. With `share` as the device's part of the columns, that takes

    share * copying + max(share * device, (1 - share) * cpu)

Each of the three costs is for the whole matrix, so a launch at one cut prices all the others. They are measured in
shared launches, because the two sides compete for bandwidth and power.
"""

from collections.abc import Sequence
from typing import NamedTuple

from npu_forward.scheduler.costs import COPYING, CPU, LaunchCosts, Shape

# A wait for a device that has already finished takes no more than this, plus this part of the CPU's time.
_IDLE_WAIT_MS, _IDLE_WAIT_PART = 0.02, 0.02
_NEAR_SHARE = 0.1


def cut_for_share(share: float, outputs: int, cuts: Sequence[int], step: int) -> int:
    """Where to divide a launch so that the device takes about `share` of it, or 0 if it is too small to divide.

    That is the nearest of `cuts`. If none is near, it is any multiple of `step`, which the device will pad.
    """
    wanted = share * outputs
    near = [cut for cut in cuts if abs(cut - wanted) <= _NEAR_SHARE * outputs]
    return min(near or range(step, outputs, step), key=lambda cut: abs(cut - wanted), default=0)


class Timing(NamedTuple):
    """What one launch took. The parts are for a shared one, where the rest of `ms` is copying."""

    ms: float
    cpu_ms: float = 0.0
    waited_ms: float = 0.0  # for the device, after the CPU had finished

    @property
    def device_finished_last(self) -> bool:
        """If it did not, nobody saw when it finished."""
        return self.waited_ms > _IDLE_WAIT_MS + _IDLE_WAIT_PART * self.cpu_ms


class Division(NamedTuple):
    ms: float
    cut: int  # the device takes the columns before it


class _Sides(NamedTuple):
    """Milliseconds for the whole matrix."""

    copying: float
    device: float
    cpu: float

    def ms(self, share: float) -> float:
        return share * self.copying + max(share * self.device, (1 - share) * self.cpu)


class Sharing(NamedTuple):
    """All that bears on dividing one shape's launches."""

    shape: Shape
    cuts: tuple[int, ...]  # where the device's part may end, in rising order
    alone: LaunchCosts
    sides: LaunchCosts

    def price(self, route: int, rows: int, cut: int) -> float | None:
        """Of one launch, or None if no shared launch like it has been measured."""
        sides = self._measured(route, rows)
        return sides.ms(cut / self.shape.outputs) if sides else None

    def best(self, route: int, rows: int) -> Division | None:
        sides = self._measured(route, rows) if self.cuts else None
        return self._cheapest(sides) if sides else None

    def ideal(self, route: int, rows: int) -> Division | None:
        """The best that can be hoped for: each side is as fast as it is alone."""
        device, cpu = self.alone.cost(route, rows), self.alone.cost(CPU, rows)
        if not self.cuts or device is None or cpu is None:
            return None
        return self._cheapest(_Sides(0.0, device, cpu))

    def age(self, route: int, rows: int, now: float) -> float:
        return max(self.sides.age(side, rows, now) for side in (route, CPU))

    def samples(self, route: int, rows: int, cut: int, timing: Timing, is_probe: bool) -> dict[int, float]:
        """What a shared launch tells of each side's cost."""
        share, together = cut / self.shape.outputs, timing.cpu_ms + timing.waited_ms
        samples = {COPYING: max(timing.ms - together, 0.0) / share, CPU: timing.cpu_ms / (1 - share)}
        if is_probe:  # it repeats one matrix, which the CPU then finds in its cache
            samples[CPU] = max(samples[CPU], self.alone.cost(CPU, rows) or 0.0)
        at_most = together / share
        believed = self.sides.cost(route, rows, typical=True) or self.alone.cost(route, rows, typical=True)
        if timing.device_finished_last or believed is None or at_most < believed:
            samples[route] = at_most
        elif is_probe:
            samples[route] = believed
        return samples

    def _measured(self, route: int, rows: int) -> _Sides | None:
        device = self.sides.cost(route, rows, typical=True)
        if device is None:
            return None
        copying, cpu = self.sides.cost(COPYING, rows), self.sides.cost(CPU, rows)
        return None if copying is None or cpu is None else _Sides(copying, device, cpu)

    def _cheapest(self, sides: _Sides) -> Division:
        return min(Division(sides.ms(cut / self.shape.outputs), cut) for cut in self.cuts)
