"""Follows changes of load and power, which slow or speed many launches at once.

A route has an estimate for every shape and fill. If each had to be found out on its own, a burst of load would send
one launch after another to a route that only looks cheaper.
"""

from statistics import median
from typing import NamedTuple

from npu_forward.scheduler.costs import CPU, SURPRISE, CostBook, Estimate, LaunchCosts, Shape

# Estimates that must be surprised in a row to show a change. Noise makes launches slower more often than faster.
_WITNESSES_OF_A_RISE, _WITNESSES_OF_A_FALL = 3, 2


class Series(NamedTuple):
    """One route's estimates for every shape and fill, which a change of load moves together."""

    route: int
    is_side: bool  # whether they are of a shared launch's side, or of the route alone

    @property
    def is_device_only(self) -> bool:
        """Whether none of its time is the host's."""
        return self.is_side and self.route > CPU

    def table(self, book: CostBook) -> dict[Shape, LaunchCosts]:
        return book.sides if self.is_side else book.shapes


class _Witness(NamedTuple):
    estimate: Estimate
    ms_before: float  # the estimate, before it was surprised
    ratio: float  # of the sample to what was expected
    number: int  # of its sample, among all


class LoadWatch:
    def __init__(self) -> None:
        self._witnesses: dict[Series, list[_Witness]] = {}
        self._slowdowns: dict[Series, float] = {}  # what each one's changes so far multiply to
        self._assumed: set[Series] = set()  # those whose last change was seen only in another
        self._samples = 0
        self._last_as_expected = 0  # the number of the latest sample that had the host's time in it and was no surprise

    def routes_in_doubt(self) -> set[int]:
        """Those that are under a load, which may end at any time, or that show the first signs of a change."""
        return {series.route for series, witnesses in self._witnesses.items() if witnesses or self._is_slowed(series)}

    def record(self, book: CostBook, shape: Shape, series: Series, rows: int, ms: float) -> None:
        """Put a sample in the book. If it confirms a change, rescale the other costs."""
        self._samples += 1
        costs = series.table(book)[shape]
        estimate = costs.estimate(series.route, rows)
        expected = costs.cost(series.route, rows, typical=True) if estimate else None
        witnesses = self._witnesses.setdefault(series, [])
        if estimate and expected and not any(witness.estimate is estimate for witness in witnesses):
            ratio = ms / expected
            if 1 / SURPRISE < ratio < SURPRISE:
                witnesses.clear()
                self._assumed.discard(series)
                if not series.is_device_only:
                    self._last_as_expected = self._samples
            else:
                if witnesses and (ratio > 1) != (witnesses[0].ratio > 1):
                    witnesses.clear()
                witnesses.append(_Witness(estimate, estimate.ms, ratio, self._samples))
        costs.record(series.route, rows, ms, book.now)
        if witnesses and len(witnesses) == (_WITNESSES_OF_A_RISE if witnesses[0].ratio > 1 else _WITNESSES_OF_A_FALL):
            self._follow(book, series, median(witness.ratio for witness in witnesses))

    def _is_slowed(self, series: Series) -> bool:
        return self._slowdowns.get(series, 1.0) > SURPRISE

    def _follow(self, book: CostBook, series: Series, factor: float) -> None:
        """The others are assumed to have changed too: a probe corrects that for less than a pass on them costs.

        A device's side is left out. It is seen only when it finishes last, so a wrong rise would go unnoticed.
        """
        others_were_unchanged = self._last_as_expected > self._witnesses[series][0].number
        self._rescale(book, series, factor, was_seen=True)
        if series in self._assumed:  # the assumption was wrong, and so probably for the others too
            for other in self._assumed - {series}:
                self._rescale(book, other, factor, was_seen=False)
            self._assumed.clear()
            return
        if others_were_unchanged or series.is_device_only:
            return
        for other in self._witnesses.keys() - {series}:
            if not other.is_device_only and (factor > 1 or self._is_slowed(other)):
                self._rescale(book, other, factor, was_seen=False)
                self._assumed.add(other)

    def _rescale(self, book: CostBook, series: Series, factor: float, was_seen: bool) -> None:
        """If a route was seen to be faster than an estimate has ever been, that one is dropped and measured again."""
        self._slowdowns[series] = max(self._slowdowns.get(series, 1.0) * factor, 1.0)
        # The witnesses have moved part of the way already.
        ms_before = {id(witness.estimate): witness.ms_before for witness in self._witnesses[series]}
        self._witnesses[series] = []
        for costs in series.table(book).values():
            fills = costs.routes.get(series.route, {})
            for fill, estimate in list(fills.items()):
                is_credible = estimate.move_to(factor * ms_before.get(id(estimate), estimate.ms))
                if was_seen and not is_credible:
                    del fills[fill]
