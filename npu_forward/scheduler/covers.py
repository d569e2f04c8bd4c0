"""The ways to cover a projection's rows with launches, and the choice among them for a whole pass."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from npu_forward.scheduler.costs import CPU, LaunchCosts
from npu_forward.scheduler.split import MARGIN


class Share(NamedTuple):
    """Consecutive rows that go to one route, in launches of `step` rows and then the remainder."""

    route: int
    rows: int
    step: int

    @property
    def launches(self) -> int:
        return -(-self.rows // self.step)


Cover = tuple[Share, ...]  # widest family first, the CPU last


class Option(NamedTuple):
    ms: float
    cover: Cover
    families: tuple[int, ...]  # the hardware contexts that it needs, in order


def covers(rows: int, widths: Sequence[int], has_cpu: bool) -> Iterator[Cover]:
    """Every cover that could be the cheapest, from `widths` (narrowest first). Wider launches come first."""
    if rows == 0:
        yield ()
    elif not widths:
        if has_cpu:
            yield (Share(CPU, rows, rows),)
    else:
        *narrower, width = widths
        most = -(-rows // width)
        # A launch of the narrowest family that beats the CPU for one block of rows does so for all of them.
        for launches in range(most, -1, -1) if narrower else dict.fromkeys((most, rows // width, 0)):
            taken = min(launches * width, rows)
            share = (Share(width, taken, width),) if taken else ()
            yield from (share + rest for rest in covers(rows - taken, narrower, has_cpu))


def priced(cover: Cover, costs: LaunchCosts, margin_below: int = 0, typical: bool = False) -> Option | None:
    """None if part of it is unmeasured. Several launches are all priced as full ones.

    If their family is narrower than `margin_below`, they must also save the two-family rule's margin.
    """
    total = 0.0
    for share in cover:
        each, launches = costs.cost(share.route, min(share.rows, share.step), typical), share.launches
        if each is None:
            return None
        is_split = launches > 1 and share.step == share.route < margin_below
        total += each * launches / (MARGIN if is_split else 1)
    return Option(total, cover, tuple(share.route for share in cover if share.route != CPU))


def cheapest_by_families(options: Sequence[Option]) -> list[Option]:
    """For each set of families, its cheapest option. The cheapest of all comes first."""
    best: dict[tuple[int, ...], Option] = {}
    for option in sorted(options, key=lambda option: option.ms):
        best.setdefault(option.families, option)
    return list(best.values())


def count_switches(families: Sequence[tuple[int, ...]]) -> int:
    """Changes of hardware context in a pass that repeats. A mixed cover starts from whichever end is loaded."""
    needs = [need for need in families if need]
    switches, loaded = 0, needs[-1][-1] if needs else None
    for need in needs:
        first, last = (need[-1], need[0]) if need[-1] == loaded else (need[0], need[-1])
        switches += (first != loaded) + len(need) - 1
        loaded = last
    return switches


def choose(order: Sequence[int], options: Sequence[Sequence[Option]], switch_ms: float) -> list[Option]:
    """One of each demand's options (cheapest first), for a pass that meets demands in `order`.

    Starts from the best of "each its cheapest" and "all in one family", then changes one demand at a time.
    """
    cheapest = [each[0] for each in options]
    if not switch_ms or len({family for option in cheapest for family in option.families}) < 2:
        return cheapest
    counts = {demand: len(list(launches)) for demand, launches in groupby(sorted(order))}

    def total(chosen: list[Option]) -> float:
        switches = count_switches([chosen[demand].families for demand in order])
        return sum(chosen[demand].ms * count for demand, count in counts.items()) + switches * switch_ms

    def within(family: int) -> list[Option]:
        return [next((option for option in each if option.families in ((), (family,))), each[0]) for each in options]

    families = sorted({family for each in options for option in each for family in option.families})
    best = min([cheapest, *map(within, families)], key=total)
    least = total(best)
    for demand, each in enumerate(options):
        for option in each:
            if option is not best[demand]:
                changed = [*best[:demand], option, *best[demand + 1 :]]
                if (cost := total(changed)) < least:
                    best, least = changed, cost
    return best
