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
from npu_forward.runtime.device.launcher import Launcher, shape_of
from npu_forward.runtime.device.npu import projection_shapes
from npu_forward.scheduler.costs import CPU, SAMPLES, Shape
from npu_forward.scheduler.covers import Cover, Share, priced
from npu_forward.scheduler.router import Demand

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


def survey(pack: Pack, launcher: Launcher) -> list[Curves]:
    """The launcher's costs for this pack's shapes are replaced. Other models share the saved file, and keep theirs."""
    router, steps = launcher.router, _steps(pack)
    for shape in steps:
        router.book.shapes.pop(shape, None)
    widths = router.routes.widths if router.routes.pays_for_padding else ()
    routes = [CPU] * (router.routes.has_cpu or not widths) + list(widths)
    jobs = [(route, rows) for route in routes for rows in sorted({router.fill(route, fill) for fill in _FILLS})]
    jobs = [(route, rows) for route, rows in jobs if route in (CPU, *widths[:1]) or rows == min(route, MAX_ROWS)]
    in_turn = [step for layer in zip_longest(*steps.values()) for step in layer if step]
    for route, rows in track(jobs, "measuring"):
        for step in in_turn * (SAMPLES + 2):  # the first round uploads, and may change context
            launcher.measure(step, route, rows)
    smallest = steps[min(steps, key=lambda shape: shape.megabytes)][0]
    for width in widths * (2 * SAMPLES * router.routes.has_contexts):
        launcher.measure(smallest, width, 1)
    measured = [shape for shape in steps if all(router.costs(shape).cost(route, 1) is not None for route in routes)]
    if not measured:
        raise LaunchError("no weights fit on the NPU, so it cannot be measured; `npu-kit doctor` says what to do")
    return [_curves(launcher, steps[shape][0].weights.role, shape, routes) for shape in measured]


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
    router, all_rows = launcher.router, range(1, MAX_ROWS + 1)

    def alone(route: int, rows: int) -> Cover:
        return (Share(route, rows, router.fill(route, rows if route == CPU else route)),)

    def ms(cover: Cover) -> float:
        option = priced(cover, router.costs(shape), typical=router.routes.has_cpu)
        assert option is not None
        return option.ms + max(len(option.families) - 1, 0) * router.switch_ms

    covers = [router.cheapest(Demand(shape, rows)) or alone(routes[0], rows) for rows in all_rows]
    return Curves(
        role,
        shape,
        {launcher.names[route]: [ms(alone(route, rows)) for rows in all_rows] for route in routes},
        [" + ".join(launcher.names[share.route] for share in cover) for cover in covers],
        list(map(ms, covers)),
    )
