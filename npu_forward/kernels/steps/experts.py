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
    """What chooses a row's experts. It works in floats, since a small error in a near tie would change the choice."""

    weights: Pointer  # float32 (experts, padded width)
    bias: Pointer
    experts: int
    renormalises: int  # whether the softmax is over the chosen experts alone


class ExpertChoices(NamedTuple):
    active: int  # experts for each row
    chosen: Pointer  # int64 (rows, active), ascending
    shares: Pointer  # float32 (rows, active)
    places: Pointer  # int64 (rows, active): rows of the experts' launches
    expert_at: Pointer  # int64 (places,): the expert that each place belongs to


@compiled
def _score_experts(values: Pointer, width: int, logits: Pointer, chooser: ExpertGate) -> None:
    for expert in range(chooser.experts):
        weights = chooser.weights + expert * width
        products = full_wide(0.0, PANEL)
        for at in range(0, width, PANEL):
            products = multiply_add(load_wide(values + at, PANEL), load_wide(weights + at, PANEL), products)
        logits[expert] = lane_sum(products) + chooser.bias[expert]


@compiled
def _best_untaken(logits: Pointer, taken: Pointer, experts: int) -> int:
    """Ties go to the lower index. The result is a valid expert even if the logits are NaN."""
    best = -1
    for expert in range(experts):
        if not taken[expert] and (best < 0 or logits[expert] > logits[best]):
            best = expert
    return best


@compiled
def _choose(row: int, logits: Pointer, chooser: ExpertGate, choices: ExpertChoices) -> None:
    """Write a row's experts and their shares. Overwrites `logits`, and as many floats after them."""
    taken = logits + chooser.experts
    for expert in range(chooser.experts):
        taken[expert] = 0
    highest = 0.0
    for rank in range(choices.active):
        best = _best_untaken(logits, taken, chooser.experts)
        taken[best] = 1
        if rank == 0:
            highest = logits[best]
    total = 0.0
    for expert in range(chooser.experts):
        if taken[expert] or not chooser.renormalises:
            logits[expert] = math.exp(logits[expert] - highest)
            total += logits[expert]
    choice = row * choices.active
    for expert in range(chooser.experts):
        if taken[expert]:
            choices.chosen[choice] = expert
            choices.shares[choice] = logits[expert] / total
            choice += 1


@compiled
def add_and_route_row(
    row: int, scratch: Pointer, branch: Output, join: Join, chooser: ExpertGate, choices: ExpertChoices, target: Input
) -> None:
    join_output(row, scratch, branch, join)
    logits = scratch + branch.width
    _score_experts(scratch, branch.width, logits, chooser)
    _choose(row, logits, chooser, choices)
    write_input(target, row, scratch)


@compiled
def group_rows(
    _task: int,
    scratch: Pointer,
    rows: Pointer,
    experts: int,
    choices: ExpertChoices,
    groups: Pointer,
    group_count: Pointer,
) -> None:
    """Give every choice a place, with a counting sort by expert, and fill in the launches' row groups."""
    choice_count = rows[0] * choices.active
    sizes = pointer_to(np.int64, scratch)
    next_places = sizes + experts
    for expert in range(experts):
        sizes[expert] = 0
    for choice in range(choice_count):
        sizes[choices.chosen[choice]] += 1

    count = first_place = 0
    for expert in range(experts):
        next_places[expert] = first_place
        if sizes[expert]:
            group = groups + 3 * count  # a row of `RowGroups.table`
            group[0], group[1], group[2] = expert, first_place, sizes[expert]
            count += 1
            first_place += sizes[expert]
    group_count[0] = count

    for choice in range(choice_count):
        expert = choices.chosen[choice]
        place = next_places[expert]
        choices.places[choice] = place
        choices.expert_at[place] = expert
        next_places[expert] += 1


@compiled
def spread_row(row: int, _scratch: Pointer, source: Input, choices: ExpertChoices, target: Input) -> None:
    """Copy a quantised row to each of its places."""
    width = source.rotation.width
    for choice in range(row * choices.active, (row + 1) * choices.active):
        place = choices.places[choice]
        target.scales[place] = source.scales[row]
        for at in range(0, width, PANEL):
            store(target.codes + place * width + at, load_wide(source.codes + row * width + at, PANEL))


@compiled
def gate_place(
    place: int, scratch: Pointer, gate_up: Output, gate: Gate, choices: ExpertChoices, target: Input
) -> None:
    """Gate one place. The inner channels of two experts are unrelated, so each expert has its own smoothing."""
    expert, shared = choices.expert_at[place], target.rotation
    apply_gate(place, scratch, gate_up, gate, expert)
    own = expert * shared.width
    rotation = Rotation(shared.channel_scales + own, shared.mix, shared.parts, shared.width, shared.shifts + own)
    own_target = Input(rotation, target.codes, target.scales, target.floats, target.shows_floats, target.limit)
    write_input(own_target, place, scratch)


@compiled
def mix_and_norm_row(
    row: int, scratch: Pointer, down: Output, choices: ExpertChoices, join: Join, target: Input
) -> None:
    """Add up a row's experts by their shares, join that to the residual stream, and norm it for the next launch."""
    for at in range(0, down.width, LANES):
        store(scratch + at, full(0.0))
    for choice in range(row * choices.active, (row + 1) * choices.active):
        place, expert, share = choices.places[choice], choices.chosen[choice], choices.shares[choice]
        for at in range(0, down.width, LANES):
            store(scratch + at, multiply_add(read_output(down, place, at, expert), share, load(scratch + at)))
    join_branch(row, scratch, join, down.width)
    write_input(target, row, scratch)
