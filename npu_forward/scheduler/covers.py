"""The ways to cover a projection's rows with launches, and the choice among them for a whole pass."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_forward.scheduler.costs import CPU


class RouteSpan(NamedTuple):
    """Consecutive rows that go to one route, in launches of `step` rows and then the remainder."""

    route: int
    rows: int
    step: int
    cut: int = 0  # if not 0, the launches are shared: the route takes the columns before it, and the CPU the others

    @property
    def launches(self) -> int:
        return math.ceil(self.rows / self.step)

    @property
    def fill(self) -> int:
        """The rows of its first launch."""
        return min(self.rows, self.step)

    def device_outputs(self, outputs: int) -> int:
        """How many of a matrix's columns the device takes."""
        return 0 if self.route == CPU else self.cut or outputs


Cover = tuple[RouteSpan, ...]  # widest family first, the CPU last


class Option(NamedTuple):
    ms: float
    cover: Cover
    families: tuple[int, ...]  # the hardware contexts that it needs, in order


def families_of(cover: Cover) -> tuple[int, ...]:
    return tuple(dict.fromkeys(span.route for span in cover if span.route != CPU))


def device_share(cover: Cover, outputs: int) -> float:
    """The part of a projection's multiplications that the device does."""
    on_device = sum(span.rows * span.device_outputs(outputs) for span in cover)
    return on_device / (sum(span.rows for span in cover) * outputs)


def covers(rows: int, widths: Sequence[int], has_cpu: bool) -> Iterator[Cover]:
    """Every cover that could be the cheapest, from `widths` (narrowest first). Wider launches come first."""
    if rows == 0:
        yield ()
        return
    if not widths:
        if has_cpu:
            yield (RouteSpan(CPU, rows, rows),)
        return
    *narrower, width = widths
    most = math.ceil(rows / width)
    # A launch of the narrowest family that beats the CPU for one block of rows does so for all of them.
    counts = range(most + 1) if narrower else {most, rows // width, 0}
    for launches in sorted(counts, reverse=True):
        taken = min(launches * width, rows)
        for rest in covers(rows - taken, narrower, has_cpu):
            yield (RouteSpan(width, taken, width), *rest) if taken else rest


def cheapest_by_families(options: Sequence[Option]) -> list[Option]:
    """For each set of families, its cheapest option. The cheapest of all comes first."""
    best: dict[tuple[int, ...], Option] = {}
    for option in sorted(options, key=lambda option: option.ms):
        best.setdefault(option.families, option)
    return list(best.values())


def count_switches(families: Sequence[tuple[int, ...]]) -> int:
    """Changes of hardware context in a pass that repeats. A mixed cover starts from whichever end is loaded."""
    needs = [need for need in families if need]
    if not needs:
        return 0
    switches, loaded = 0, needs[-1][-1]
    for need in needs:
        first, last = need[0], need[-1]
        if last == loaded:
            first, last = last, first
        switches += len(need) - 1 if first == loaded else len(need)
        loaded = last
    return switches


def choose(order: Sequence[int], options: Sequence[Sequence[Option]], switch_ms: float) -> list[Option]:
    """One of each demand's options (cheapest first), for a pass that meets demands in `order`.

    Starts from the best of "each its cheapest" and "all in one family", then changes one demand at a time.
    """
    cheapest = [each[0] for each in options]
    if not switch_ms or len({family for option in cheapest for family in option.families}) < 2:
        return cheapest
    counts = Counter(order)

    def total(chosen: list[Option]) -> float:
        switches = count_switches([chosen[demand].families for demand in order])
        return sum(chosen[demand].ms * count for demand, count in counts.items()) + switches * switch_ms

    families = sorted({family for each in options for option in each for family in option.families})
    in_one_family = [[_cheapest_within(family, each) for each in options] for family in families]
    best = min([cheapest, *in_one_family], key=total)
    least = total(best)
    for demand, each in enumerate(options):
        for option in each:
            if option is best[demand]:
                continue
            changed = [*best[:demand], option, *best[demand + 1 :]]
            cost = total(changed)
            if cost < least:
                best, least = changed, cost
    return best


def _cheapest_within(family: int, options: Sequence[Option]) -> Option:
    """The cheapest that needs no other family, if there is one."""
    return next((option for option in options if option.families in ((), (family,))), options[0])
