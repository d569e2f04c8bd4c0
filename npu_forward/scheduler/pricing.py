"""What each way of running one projection would cost."""

from collections.abc import Iterator

from npu_forward.scheduler.costs import CPU
from npu_forward.scheduler.covers import Cover, Option, RouteSpan, cheapest_by_families, covers, families_of
from npu_forward.scheduler.plans import Routes
from npu_forward.scheduler.sharing import Sharing
from npu_forward.scheduler.split import MARGIN, Decision, Widths, blocks, decide

HYSTERESIS = 0.94  # beside a CPU, the cover in use is priced at this share of its cost


class Prices:
    """For one shape, from its costs as they stand."""

    def __init__(self, routes: Routes, sharing: Sharing) -> None:
        self.routes, self.sharing, self.costs = routes, sharing, sharing.alone

    def is_measured(self, rows: int) -> bool:
        """Whether every route that could serve these rows has a cost."""
        routes = self.routes
        return all(self.costs.cost(route, routes.fill(route, rows)) is not None for route in routes.relevant(rows))

    def options(self, rows: int, in_use: Cover = (), may_fill_device: bool = True) -> list[Option]:
        """The cheapest cover for each set of families, or none while a route that could serve is unmeasured.

        Without `may_fill_device`, no launch gives the device all of the columns.
        """
        if not self.is_measured(rows):
            return []
        offers: dict[RouteSpan, Option | None] = {}  # many covers have a span in common
        options = []
        for cover in self._covers(rows):
            for span in cover:
                if span not in offers:
                    offers[span] = self._offer(span, needs_margin=not in_use, may_fill_device=may_fill_device)
            parts = [offer for offer in map(offers.get, cover) if offer]
            if len(parts) < len(cover):
                continue
            ms = sum(part.ms for part in parts)
            spans = tuple(span for part in parts for span in part.cover)
            if in_use and _rows_by_route(spans) == _rows_by_route(in_use):
                ms *= HYSTERESIS
            options.append(Option(ms, spans, families_of(cover)))
        return cheapest_by_families(options)

    def of(self, cover: Cover) -> float | None:
        """None if part of it is unmeasured."""
        total = 0.0
        for span in cover:
            ms = self._span_ms(span)
            if ms is None:
                return None
            total += ms
        return total

    def decide(self, rows: int, resident: bool = True) -> Decision:
        """The two-family rule, for a chunk that fits the wide family."""
        routes = self.routes
        narrow = routes.narrow_rows if routes.forced_split and resident else routes.narrow
        return decide(
            rows,
            Widths(narrow, routes.wide),
            self.costs,
            forced=routes.forced_split,
            resident=resident,
            pays_for_padding=routes.pays_for_padding,
        )

    def by_rule(self, rows: int, resident: bool = True) -> Iterator[RouteSpan]:
        """Chunk by chunk, so that each decision sees what the one before has measured."""
        narrow, wide = self.routes.narrow, self.routes.wide
        step = self.routes.fill(narrow, narrow) if resident else narrow
        for chunk in blocks(rows, wide):
            yield RouteSpan(narrow, chunk, step) if self.decide(chunk, resident).split else RouteSpan(wide, chunk, wide)

    def _covers(self, rows: int) -> Iterator[Cover]:
        routes = self.routes
        if routes.is_width_fixed:
            yield tuple(self.by_rule(rows))
            if routes.has_cpu:
                yield routes.on_cpu(rows)
            return
        for cover in covers(rows, routes.widths, routes.has_cpu):
            # Rows that fit one narrow launch take a wider one only to avoid a switch.
            last = cover[-1]
            is_needlessly_wide = last.route > routes.narrow and blocks(last.rows, last.step)[-1] <= routes.narrow
            if routes.has_contexts or not is_needlessly_wide:
                yield cover

    def _span_ms(self, span: RouteSpan) -> float | None:
        """Several launches are all priced as full ones."""
        if span.cut:
            each = self.sharing.price(span.route, span.fill, span.cut)
        else:
            each = self.costs.cost(span.route, span.fill, typical=self.routes.has_cpu)
        return None if each is None else each * span.launches

    def _offer(self, span: RouteSpan, needs_margin: bool, may_fill_device: bool) -> Option | None:
        """A span as it is or shared with the CPU, whichever is cheaper.

        With `needs_margin`, launches that split a wider one must also save the two-family rule's margin, which is the
        hysteresis of a first choice.
        """
        offers = []
        ms = self._span_ms(span)
        if ms is not None and (may_fill_device or span.route == CPU):
            offers.append(Option(ms, (span,), ()))
        if span.route != CPU and (shared := self._shared(span)):
            offers.append(shared)
        if not offers:
            return None
        best = min(offers)
        is_split = span.launches > 1 and span.step == span.route < self.routes.widths[-1]
        return best._replace(ms=best.ms / MARGIN) if is_split and needs_margin else best

    def _shared(self, span: RouteSpan) -> Option | None:
        """The CPU pays only for live rows, so a launch that is not full has a cut of its own."""
        remainder = span.rows % span.step
        ms, spans = 0.0, []
        for rows in filter(None, (span.rows - remainder, remainder)):
            part = span._replace(rows=rows)
            division = self.sharing.best(part.route, part.fill)
            if division is None:
                return None
            ms += division.ms * part.launches
            spans.append(part._replace(cut=division.cut))
        return Option(ms, tuple(spans), ())


def _rows_by_route(cover: Cover) -> dict[int, int]:
    """A cover without its cuts, which cost nothing to move."""
    rows: dict[int, int] = {}
    for span in cover:
        rows[span.route] = rows.get(span.route, 0) + span.rows
    return rows
