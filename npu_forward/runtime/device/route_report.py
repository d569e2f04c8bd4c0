"""What a launcher has done, for people: the names of routes, the launches on each, and the latest plans."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from npu_forward.kernels.backends.contract import KernelFamily
from npu_forward.scheduler.costs import CPU, CostBook, Shape
from npu_forward.scheduler.covers import Cover, device_share


class RouteNames:
    def __init__(self, backend: str, families: Mapping[int, KernelFamily]) -> None:
        """`families` are by their routes."""
        self._alone = {CPU: "cpu"} | {route: f"{backend}/{family.rows}" for route, family in families.items()}
        self.routes = sorted(self._alone)

    def of(self, route: int, is_shared: bool = False) -> str:
        return f"{self._alone[route]}-shared" if is_shared else self._alone[route]

    def of_cover(self, cover: Cover, outputs: int) -> str:
        """Such as "2 x xdna/256-shared (50%) + cpu", where the share is the device's."""
        parts = []
        for span in cover:
            repeats = f"{span.launches} x " if span.launches > 1 else ""
            share = f" ({span.cut / outputs:.0%})" if span.cut else ""
            parts.append(repeats + self.of(span.route, span.cut > 0) + share)
        return " + ".join(parts)


class Planned(NamedTuple):
    """What a pass did with the projection of one shape that had the most rows."""

    role: str
    rows: int
    cover: Cover | None  # None if it went by the two-family rule


class SharedLaunch(NamedTuple):
    rows: int
    cut: int
    ms: float


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # launches by route
        self.planned: dict[Shape, Planned] = {}
        self.shared: dict[tuple[Shape, int], SharedLaunch] = {}  # the latest on each route

    def shapes(self, book: CostBook, names: RouteNames, is_share_forced: bool) -> list[dict[str, Any]]:
        """Each shape's costs and latest plan, as JSON values. It copies what it reads, so any thread may call it."""
        described = []
        for shape, (role, rows, cover) in list(self.planned.items()):
            # With a forced share, the book's costs are those of shared launches too.
            costs = [] if is_share_forced else _costs_alone(book, shape, names)
            for route in names.routes:
                if launch := self.shared.get((shape, route)):
                    name, share = names.of(route, is_shared=True), launch.cut / shape.outputs
                    costs.append({"route": name, "rows": launch.rows, "ms": launch.ms, "npu_share": share})
            last_plan = None
            if cover:
                text, share = names.of_cover(cover, shape.outputs), device_share(cover, shape.outputs)
                last_plan = {"rows": rows, "plan": text, "npu_share": share}
            described.append({"role": role, **shape._asdict(), "costs": costs, "last_plan": last_plan})
        return described


def _costs_alone(book: CostBook, shape: Shape, names: RouteNames) -> list[dict[str, Any]]:
    costs, described = book.shapes.get(shape), []
    for route in names.routes:
        fills = dict(costs.routes.get(route, {})) if costs else {}
        for _, estimate in sorted(fills.items()):
            described.append({"route": names.of(route), "rows": round(estimate.rows), "ms": estimate.ms})
    return described
