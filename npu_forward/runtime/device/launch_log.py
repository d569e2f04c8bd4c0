"""Says, once each, that a chunk was split, that one was not, and that the NPU is in use."""

import functools
from collections.abc import Mapping

from npu_forward.log import logger
from npu_forward.scheduler.costs import CPU
from npu_forward.scheduler.covers import Cover
from npu_forward.scheduler.router import Demand, Router
from npu_forward.scheduler.split import Reason, blocks


@functools.cache
def say_once(text: str) -> None:
    """However many models the process loads."""
    if text:
        logger().info(text)


def cover_text(cover: Cover, names: Mapping[int, str]) -> str:
    """Such as "2 x xdna/128 + cpu"."""
    return " + ".join(f"{share.launches} x " * (share.launches > 1) + names[share.route] for share in cover)


def _launches(cover: Cover) -> list[tuple[int, int]]:
    return [(share.route, rows) for share in cover for rows in blocks(share.rows, share.step)]


class LaunchLog:
    def __init__(self, names: Mapping[int, str], costs_are_saved: bool = False) -> None:
        self._names = names
        self._whose = "wall times of this process and earlier ones" if costs_are_saved else "this process's wall times"
        self._said: set[str] = set()

    def note(self, router: Router, demand: Demand, cover: Cover | None, role: str, resident: bool = True) -> None:
        """`cover` is about to run, or the two-family rule if there is none."""
        routes = router.routes
        if routes.has_cpu and cover and cover[0].route != CPU and self._is_first("npu"):
            logger().info(f"[route] {demand.rows} row(s) of {role} run as {cover_text(cover, self._names)}")
        if len(routes.widths) == 1 or {"split", "kept"} <= self._said:
            return
        if cover is None or _launches(cover) == _launches(tuple(router.by_rule(demand))):
            for chunk in dict.fromkeys(blocks(demand.rows, routes.widths[-1])):
                self._note_chunk(router, Demand(demand.shape, chunk), role, resident)

    def _note_chunk(self, router: Router, chunk: Demand, role: str, resident: bool) -> None:
        _, split, reason = router.decide(chunk.shape, chunk.rows, resident)
        if reason in (Reason.NO_CHOICE, Reason.PROBE) or not self._is_first("split" if split else "kept"):
            return
        wide = router.routes.widths[-1]
        narrow = router.fill(router.routes.widths[0], wide)
        subject = f"[batch] a {chunk.rows}-row chunk"
        launches = f"{len(blocks(chunk.rows, narrow))} launch(es) of {narrow} rows"
        if not split:
            logger().info(f"{subject} keeps one {wide}-row launch, not {launches}: {reason.value} ({role})")
        elif reason is Reason.FORCED:
            logger().info(f"{subject} runs as {launches} instead of one {wide}-row launch (NPU_PREFILL_SPLIT=1)")
        else:
            costs = router.costs(chunk.shape)
            logger().info(
                f"{subject} runs as {launches} instead of one {wide}-row launch:"
                f" measured {costs.cost(narrow, narrow):.2f} ms per {narrow}-row launch"
                f" against {costs.cost(wide, wide):.2f} ms per {wide}-row launch"
                f" ({role}; NPU_PREFILL_SPLIT=0 keeps the wide launch)"
            )
            logger().info(f"[batch] costs are {self._whose} around each launch")

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._said
        self._said.add(topic)
        return is_first
