"""Says, once each, that a chunk was split, that one was not, that the NPU is in use, and that a launch was shared."""

import functools
from collections.abc import Iterable

from npu_forward.log import logger
from npu_forward.runtime.device.route_report import RouteNames
from npu_forward.scheduler.costs import CPU
from npu_forward.scheduler.covers import Cover, RouteSpan
from npu_forward.scheduler.plans import Demand
from npu_forward.scheduler.pricing import Prices
from npu_forward.scheduler.router import Router
from npu_forward.scheduler.split import Reason, blocks


@functools.cache
def say_once(text: str) -> None:
    """However many models the process loads."""
    if text:
        logger().info(text)


def _launches(spans: Iterable[RouteSpan]) -> list[tuple[int, int]]:
    return [(span.route, rows) for span in spans for rows in blocks(span.rows, span.step)]


class LaunchLog:
    def __init__(self, names: RouteNames, costs_are_saved: bool = False) -> None:
        self._names = names
        self._whose = "wall times of this process and earlier ones" if costs_are_saved else "this process's wall times"
        self._said: set[str] = set()

    def note(self, router: Router, demand: Demand, cover: Cover | None, role: str, resident: bool = True) -> None:
        """`cover` is about to run, or the two-family rule if there is none."""
        routes = router.routes
        if cover:
            self._note_route(demand, cover, role, routes.has_cpu)
        if len(routes.widths) == 1 or {"split", "kept"} <= self._said:
            return
        prices = router.prices(demand.shape)
        if cover is None or _launches(cover) == _launches(prices.by_rule(demand.rows)):
            for chunk in dict.fromkeys(blocks(demand.rows, routes.wide)):
                self._note_chunk(prices, chunk, role, resident)

    def _note_route(self, demand: Demand, cover: Cover, role: str, has_cpu: bool) -> None:
        is_shared = any(span.cut for span in cover)
        has_left_the_cpu = has_cpu and cover[0].route != CPU
        if (is_shared or has_left_the_cpu) and self._is_first("shared" if is_shared else "npu"):
            text = self._names.of_cover(cover, demand.shape.outputs)
            logger().info(f"[route] {demand.rows} row(s) of {role} run as {text}")

    def _note_chunk(self, prices: Prices, rows: int, role: str, resident: bool) -> None:
        _, split, reason = prices.decide(rows, resident)
        if reason in (Reason.NO_CHOICE, Reason.PROBE) or not self._is_first("split" if split else "kept"):
            return
        wide = prices.routes.wide
        narrow = prices.routes.fill(prices.routes.narrow, wide)
        subject = f"[batch] a {rows}-row chunk"
        launches = f"{len(blocks(rows, narrow))} launch(es) of {narrow} rows"
        if not split:
            logger().info(f"{subject} keeps one {wide}-row launch, not {launches}: {reason.value} ({role})")
        elif reason is Reason.FORCED:
            logger().info(f"{subject} runs as {launches} instead of one {wide}-row launch (NPU_PREFILL_SPLIT=1)")
        else:
            logger().info(
                f"{subject} runs as {launches} instead of one {wide}-row launch:"
                f" measured {prices.costs.cost(narrow, narrow):.2f} ms per {narrow}-row launch"
                f" against {prices.costs.cost(wide, wide):.2f} ms per {wide}-row launch"
                f" ({role}; NPU_PREFILL_SPLIT=0 keeps the wide launch)"
            )
            logger().info(f"[batch] costs are {self._whose} around each launch")

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._said
        self._said.add(topic)
        return is_first
