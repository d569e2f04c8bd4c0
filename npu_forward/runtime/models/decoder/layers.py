"""A decoder layer's maths, as steps. The forward pass chains every layer's; calibration runs one layer at a time."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from npu_forward.kernels.launch.gemm import RowGroups
from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.buffers import round_up
from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.steps.decoder import Gate, Join, Norm, add_and_norm_row, enter_row, gate_row
from npu_forward.kernels.steps.experts import (
    ExpertChoices,
    ExpertGate,
    add_and_route_row,
    gate_place,
    group_rows,
    mix_and_norm_row,
    spread_row,
)
from npu_forward.kernels.steps.projection import Input, Output
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.models.decoder.mixer import Mixer
from npu_forward.runtime.models.decoder.parts import Parts
from npu_forward.runtime.models.wiring import RowSet, Wired, Wiring

# GELU's tanh form as a sigmoid, since (1 + tanh(x)) / 2 is sigmoid(2 * x).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


class _Joins(NamedTuple):
    """Where a layer's two branches enter the residual stream."""

    after_mixer: Join
    after_feed_forward: Join


def _gate_of(decoder: DecoderConfig) -> Gate:
    limit, up_offset = float(decoder.swiglu_limit), float(decoder.up_offset)
    if "gelu" in decoder.hidden_act:
        return Gate(_GELU_LINEAR, _GELU_CUBIC, limit, up_offset)
    return Gate(float(decoder.swiglu_alpha), 0.0, limit, up_offset)


class Layers:
    def __init__(self, parts: Parts, mixers: Mapping[int, Mixer], shows_floats: bool = False) -> None:
        """`mixers` maps the index of each layer that will be built to its mixer."""
        self._parts, self._mixers = parts, mixers
        self.mixers = list(dict.fromkeys(mixers.values()))  # without repeats
        self._gate = _gate_of(parts.decoder)
        active = parts.decoder.num_experts_per_tok
        places = len(parts.hidden) * active  # each row takes a place in the launch of every expert that it chose
        self.expert_wiring = Wiring(places, shows_floats)
        self.choices = ExpertChoices(
            active,
            chosen=np.zeros(places, np.int64),
            shares=np.zeros(places, np.float32),
            places=np.zeros(places, np.int64),
            expert_at=np.zeros(places, np.int64),
        )

    def entry(self, index: int) -> tuple[Norm, Wired]:
        """A layer's first norm and launch. The step before the layer does that norm."""
        return self._parts.norm(f"layers.{index}.attn_norm"), self._mixers[index].entry(self._parts, index)

    def opening(self, multiplier: float, norm: Norm, target: Input) -> list[Step]:
        """The steps that run before the first layer. Call this after `layer` has been called for every layer."""
        parts = self._parts
        steps = [step for mixer in self.mixers for step in mixer.opening_steps(parts)]
        return [*steps, Step(enter_row, parts.hidden, multiplier, norm, target, over=parts.rows.count)]

    def layer(self, index: int, entry: Wired, rows: RowSet, next_norm: Norm, target: Input) -> list[Step]:
        """`rows` are those that go on past the mixer. Their result is normed by `next_norm` into `target`."""
        parts, decoder, name = self._parts, self._parts.decoder, f"layers.{index}"
        mixed = self._mixers[index].mix(parts, index, entry, rows)

        def join(branch: str, norm: Norm) -> Join:
            branch_norm = parts.norm(f"{name}.{branch}_post_norm", present=decoder.branch_norms)
            return Join(parts.hidden, mixed.origins, branch_norm, float(decoder.residual_multiplier), norm)

        joins = _Joins(join("attn", parts.norm(f"{name}.ffn_norm")), join("ffn", next_norm))
        feed_forward = self._routed if decoder.experts(index) else self._dense
        return [entry.launch, *mixed.steps, *feed_forward(index, rows, mixed.output, joins, target)]

    def _dense(self, index: int, rows: RowSet, attended: Output, joins: _Joins, target: Input) -> list[Step]:
        decoder = self._parts.decoder
        width, inner = decoder.hidden_size, round_up(decoder.inner_size(index), PANEL)
        gate_up = self._parts.wire(f"layers.{index}.ffn_gate_up", width, 2 * inner, rows)
        down = self._parts.wire(f"layers.{index}.ffn_down", inner, width, rows)
        return [
            Step(add_and_norm_row, attended, joins.after_mixer, gate_up.input, over=rows.count),
            gate_up.launch,
            Step(gate_row, gate_up.output, self._gate, down.input, over=rows.count),
            down.launch,
            Step(add_and_norm_row, down.output, joins.after_feed_forward, target, over=rows.count),
        ]

    def _routed(self, index: int, rows: RowSet, attended: Output, joins: _Joins, target: Input) -> list[Step]:
        decoder, tensors, name = self._parts.decoder, self._parts.tensors, f"layers.{index}"
        width, inner = decoder.hidden_size, round_up(decoder.inner_size(index), PANEL)
        experts, choices = decoder.num_experts, self.choices

        weights = tensors.tensor(f"{name}.router", (experts, round_up(width, PANEL)), np.float32)
        bias = tensors.vector(f"{name}.router_bias", experts) if decoder.mlp_bias else np.zeros(experts, np.float32)
        chooser = ExpertGate(weights, bias, experts, decoder.norm_topk_prob)

        groups = RowGroups(experts)
        gate_up_stack = tensors.projection(f"{name}.experts_gate_up", width, 2 * inner, experts)
        down_stack = tensors.projection(f"{name}.experts_down", inner, width, experts, own_inputs=True)
        ungrouped = self._parts.wiring.wire(gate_up_stack, groups).input  # rows are quantised here, then spread
        gate_up = self.expert_wiring.wire(gate_up_stack, groups)
        down = self.expert_wiring.wire(down_stack, groups)
        return [
            Step(add_and_route_row, attended, joins.after_mixer, chooser, choices, ungrouped, over=rows.count),
            Step(group_rows, rows.count, experts, choices, groups.table, groups.count),
            Step(spread_row, ungrouped, choices, gate_up.input, over=rows.count),
            gate_up.launch,
            Step(gate_place, gate_up.output, self._gate, choices, down.input, over=rows.count, times=choices.active),
            down.launch,
            Step(mix_and_norm_row, down.output, choices, joins.after_feed_forward, target, over=rows.count),
        ]
