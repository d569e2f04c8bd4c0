"""Measures every route for a pack's projections, and lays out cost against rows."""

from collections import defaultdict
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from npu_forward.errors import LaunchError
from npu_forward.kernels.launch.gemm import Launch, RowGroups
from npu_forward.kernels.program.buffers import zeros
from npu_forward.packs.format.pack import Pack
from npu_forward.progress import track
from npu_forward.runtime.device.launcher import Launcher
from npu_forward.runtime.device.layout import shape_of
from npu_forward.runtime.device.npu import projection_shapes
from npu_forward.scheduler.costs import CPU, SAMPLES, Shape
from npu_forward.scheduler.covers import Cover, RouteSpan, device_share, families_of
from npu_forward.scheduler.plans import Demand, Piece, Routes

MAX_ROWS = 256
_FILLS = [1 << power for power in range(MAX_ROWS.bit_length())]
_MEGABYTES_OF_A_SHAPE = 64  # with the other shapes between, no launch finds its weights in a cache


class Curves(NamedTuple):
    """One shape's costs, for 1 to `MAX_ROWS` rows."""

    role: str
    shape: Shape
    routes: dict[str, list[float]]  # ms, if all rows take that route
    plans: list[str]  # the routes that the plan uses
    planned: list[float]  # ms
    npu_shares: list[float]  # the device's part of the plan's multiplications


def survey(pack: Pack, launcher: Launcher) -> list[Curves]:
    """The launcher's costs for this pack's shapes are replaced. Other models share the saved file, and keep theirs."""
    router, steps = launcher.router, _steps(pack)
    for shape in steps:
        router.book.shapes.pop(shape, None)
        router.book.sides.pop(shape, None)
    families = list(router.routes.widths) if router.routes.pays_for_padding else []
    routes = [CPU, *families] if router.routes.has_cpu or not families else families
    jobs = [_Job(route, rows) for route in routes for rows in _fills_alone(router.routes, route)]
    if router.routes.has_cpu and launcher.share is None:
        jobs += [_Job(family, rows, is_shared=True) for family in families for rows in _fills_shared(families, family)]
    in_turn = [step for layer in zip_longest(*steps.values()) for step in layer if step]
    for job in track(jobs, "measuring"):
        for step in in_turn * (SAMPLES + 2):  # the first round uploads, and may change context
            _measure(launcher, step, job)
    if router.routes.has_contexts:
        smallest = steps[min(steps, key=lambda shape: shape.megabytes)][0]
        for family in families * (2 * SAMPLES):  # each of these changes context
            launcher.measure(smallest, Piece(family, 0, 1))
    measured = [shape for shape in steps if all(router.costs(shape).cost(route, 1) is not None for route in routes)]
    if not measured:
        raise LaunchError("no weights fit on the NPU, so it cannot be measured; `npu-kit doctor` says what to do")
    return [_curves(launcher, steps[shape][0].weights.role, shape, routes) for shape in measured]


class _Job(NamedTuple):
    route: int
    rows: int
    is_shared: bool = False


def _fills_alone(routes: Routes, route: int) -> list[int]:
    """A wide launch costs the same however few of its rows are live."""
    if route in (CPU, routes.narrow):
        return sorted({routes.fill(route, fill) for fill in _FILLS})
    return [min(route, MAX_ROWS)]


def _fills_shared(families: list[int], family: int) -> list[int]:
    """Those that no narrower family holds. The CPU's side costs about the same beside any family."""
    narrower = max((other for other in families if other < family), default=0)
    return [fill for fill in _FILLS if narrower < fill <= family]


def _measure(launcher: Launcher, step: Launch, job: _Job) -> None:
    """A shared launch is cut where the costs so far say is best, and so finds its way there."""
    cut = 0
    if job.is_shared:
        sharing = launcher.router.sharing(shape_of(step.weights))
        division = sharing.best(job.route, job.rows) or sharing.ideal(job.route, job.rows)
        if division is None:
            return
        cut = division.cut
    launcher.measure(step, Piece(job.route, 0, job.rows, cut))


def _steps(pack: Pack) -> dict[Shape, list[Launch]]:
    steps: dict[Shape, list[Launch]] = defaultdict(list)
    for name, sizes in projection_shapes(pack).items():
        matrices, own_inputs = len(pack.tensors[f"{name}.panels"]), pack.tensors[f"{name}.smoothing"].ndim > 1
        for weights in pack.projection(name, *sizes, matrices, own_inputs).weights.matrices:
            shape = shape_of(weights)
            same = steps[shape]
            if len(same) * shape.megabytes < _MEGABYTES_OF_A_SHAPE:
                activations = same[0].activations if same else np.ones((MAX_ROWS, shape.inputs), np.int8)
                sums = same[0].sums if same else zeros((MAX_ROWS, shape.outputs), np.int32)
                same.append(Launch(weights, activations, sums, RowGroups()))
    return steps


def _curves(launcher: Launcher, role: str, shape: Shape, routes: list[int]) -> Curves:
    router, names, all_rows = launcher.router, launcher.names, range(1, MAX_ROWS + 1)
    prices, sharing = router.prices(shape), router.sharing(shape)

    def alone(route: int, rows: int) -> RouteSpan:
        return RouteSpan(route, rows, router.routes.fill(route, rows if route == CPU else route))

    def shared(route: int, rows: int) -> RouteSpan:
        """Or alone, where sharing is unmeasured."""
        span = alone(route, rows)
        division = sharing.best(route, span.fill)
        return span._replace(cut=division.cut) if division else span

    def ms(cover: Cover) -> float:
        price, switches = prices.of(cover), max(len(families_of(cover)) - 1, 0)
        assert price is not None
        return price + switches * router.switch_ms

    curves = {}
    for route in routes:
        curves[names.of(route, bool(launcher.share))] = [ms((alone(route, rows),)) for rows in all_rows]
        if route != CPU and sharing.best(route, min(route, MAX_ROWS)):
            curves[names.of(route, is_shared=True)] = [ms((shared(route, rows),)) for rows in all_rows]
    covers = [router.cheapest(Demand(shape, rows)) or (alone(routes[0], rows),) for rows in all_rows]
    as_run = [launcher.with_forced_cut(shape, cover) for cover in covers]
    return Curves(
        role,
        shape,
        curves,
        [" + ".join(dict.fromkeys(names.of(span.route, span.cut > 0) for span in cover)) for cover in as_run],
        [ms(cover) for cover in covers],
        [device_share(cover, shape.outputs) for cover in as_run],
    )
