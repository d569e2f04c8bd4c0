"""The steps around a layer of routed experts.

Each row is quantised once, and copied to a place in the group of every expert that it chose. The groups go through
ordinary launches, and a row's results are added in the order of its experts, whatever else is in the pass.
"""

import math
from typing import NamedTuple

import numpy as np

from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.steps.decoder import Gate, Join, apply_gate, join_branch, join_output
from npu_forward.kernels.steps.projection import Input, Output, Rotation, read_output, write_input
from npu_forward.kernels.vector.lanes import full, full_wide, lane_sum, multiply_add
from npu_forward.kernels.vector.memory import load, load_wide, pointer_to, store
from npu_forward.kernels.vector.types import LANES


class ExpertGate(NamedTuple):
    """In floats, since a small error in a near tie would choose another expert."""

    weights: Pointer  # float32 (experts, padded width)
    bias: Pointer
    experts: int
    renormalises: int  # whether the softmax is over the chosen experts alone


class ExpertChoices(NamedTuple):
    active: int  # experts for each row
    chosen: Pointer  # int64 (rows, active), ascending
    shares: Pointer  # float32 (rows, active)
    places: Pointer  # int64 (rows, active): rows of the experts' launches
    expert_at: Pointer  # int64, for each place


@compiled
def _choose(row: int, values: Pointer, width: int, logits: Pointer, router: ExpertGate, routes: ExpertChoices) -> None:
    taken, highest = logits + router.experts, 0.0
    for expert in range(router.experts):
        weights, products = router.weights + expert * width, full_wide(0.0, PANEL)
        for at in range(0, width, PANEL):
            products = multiply_add(load_wide(values + at, PANEL), load_wide(weights + at, PANEL), products)
        logits[expert], taken[expert] = lane_sum(products) + router.bias[expert], 0
    for rank in range(routes.active):
        best = -1  # ties go to the lower index, and even NaN leaves a valid one
        for expert in range(router.experts):
            if not taken[expert] and (best < 0 or logits[expert] > logits[best]):
                best = expert
        taken[best] = 1
        highest = logits[best] if rank == 0 else highest
    total, choice = 0.0, row * routes.active
    for expert in range(router.experts):
        if taken[expert] or not router.renormalises:
            logits[expert] = math.exp(logits[expert] - highest)
            total += logits[expert]
    for expert in range(router.experts):
        if taken[expert]:
            routes.chosen[choice], routes.shares[choice] = expert, logits[expert] / total
            choice += 1


@compiled
def add_and_route_row(
    row: int, scratch: Pointer, branch: Output, join: Join, router: ExpertGate, routes: ExpertChoices, target: Input
) -> None:
    join_output(row, scratch, branch, join)
    _choose(row, scratch, branch.width, scratch + branch.width, router, routes)
    write_input(target, row, scratch)


@compiled
def group_rows(
    _task: int,
    scratch: Pointer,
    rows: Pointer,
    experts: int,
    routes: ExpertChoices,
    groups: Pointer,
    group_count: Pointer,
) -> None:
    """Sort the choices by expert, and fill in the launches' row groups."""
    cursors, choices = pointer_to(np.int64, scratch), rows[0] * routes.active
    for expert in range(experts):
        cursors[expert] = 0
    for choice in range(choices):
        cursors[routes.chosen[choice]] += 1
    count = first = 0
    for expert in range(experts):
        size, cursors[expert] = cursors[expert], first
        if size:
            groups[3 * count], groups[3 * count + 1], groups[3 * count + 2] = expert, first, size
            count, first = count + 1, first + size
    group_count[0] = count
    for choice in range(choices):
        expert = routes.chosen[choice]
        routes.places[choice], routes.expert_at[cursors[expert]] = cursors[expert], expert
        cursors[expert] += 1


@compiled
def spread_row(row: int, _scratch: Pointer, source: Input, routes: ExpertChoices, target: Input) -> None:
    width = source.rotation.width
    for choice in range(row * routes.active, (row + 1) * routes.active):
        place = routes.places[choice]
        target.scales[place] = source.scales[row]
        for at in range(0, width, PANEL):
            store(target.codes + place * width + at, load_wide(source.codes + row * width + at, PANEL))


@compiled
def gate_place(place: int, scratch: Pointer, gate_up: Output, gate: Gate, routes: ExpertChoices, target: Input) -> None:
    """Experts' inner channels have nothing in common, so each has its own means and smoothing."""
    expert, shared = routes.expert_at[place], target.rotation
    apply_gate(place, scratch, gate_up, gate, expert)
    own = expert * shared.width
    rotation = Rotation(shared.channel_scales + own, shared.mix, shared.parts, shared.width, shared.shifts + own)
    write_input(Input(rotation, target.codes, target.scales, target.floats, target.shows_floats), place, scratch)


@compiled
def mix_and_norm_row(
    row: int, scratch: Pointer, down: Output, routes: ExpertChoices, join: Join, target: Input
) -> None:
    for at in range(0, down.width, LANES):
        store(scratch + at, full(0.0))
    for choice in range(row * routes.active, (row + 1) * routes.active):
        place, expert, share = routes.places[choice], routes.chosen[choice], routes.shares[choice]
        for at in range(0, down.width, LANES):
            store(scratch + at, multiply_add(read_output(down, place, at, expert), share, load(scratch + at)))
    join_branch(row, scratch, join, down.width)
    write_input(target, row, scratch)
