"""A decoder layer's maths, as steps. The forward pass chains every layer's; calibration runs one layer at a time."""

import math

import numpy as np

from npu_forward.kernels.attention.pages import Layer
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
from npu_forward.kernels.steps.rotary import Rotary, compute_turns, place_row
from npu_forward.packs.format.pack import Tensors
from npu_forward.runtime.models.decoder.attention import AttentionLayers
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.models.decoder.families.rope import Rope
from npu_forward.runtime.models.wiring import RowSet, Wired, Wiring

_NO_NORM = Norm(np.zeros(0, np.float32), 0, 0.0)
_GELU = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2 * x)


class DecoderSteps:
    """Before a pass, fill in `hidden`, `positions`, `rows` and the attention's spans."""

    def __init__(
        self,
        tensors: Tensors,
        decoder: DecoderConfig,
        attention: AttentionLayers,
        wiring: Wiring,
        context: int,
        shows_floats: bool = False,
    ) -> None:
        self._tensors, self._decoder, self._attention, self._wiring = tensors, decoder, attention, wiring
        self._context = context
        self.rows = RowSet()
        self.hidden = wiring.buffer("hidden", round_up(decoder.hidden_size, PANEL), np.float32)
        self.positions = wiring.buffer("positions", 1, np.int64)[:, 0]
        self._rotaries: dict[Rope, Rotary] = {}

        linear, cubic = (_GELU, _GELU * 0.044715) if "gelu" in decoder.hidden_act else (decoder.swiglu_alpha, 0)
        self._gate = Gate(*map(float, (linear, cubic, decoder.swiglu_limit, decoder.up_offset)))
        active = decoder.num_experts_per_tok
        places = len(self.hidden) * active
        self.expert_wiring = Wiring(places, shows_floats)
        chosen, placed, expert_at = np.zeros((3, places), np.int64)
        self.routes = ExpertChoices(active, chosen, np.zeros(places, np.float32), placed, expert_at)

    def wire(self, name: str, inputs: int, outputs: int, rows: RowSet) -> Wired:
        return self._wiring.wire(self._tensors.projection(name, inputs, outputs), rows.groups)

    def norm(self, name: str, width: int | None = None, present: bool = True) -> Norm:
        width = width or self._decoder.hidden_size
        return (
            Norm(self._tensors.vector(name, width), width, float(self._decoder.rms_norm_eps)) if present else _NO_NORM
        )

    def entry(self, index: int) -> tuple[Norm, Wired]:
        """A layer's first norm and launch. The step before the layer does that norm."""
        outputs = sum(self._decoder.qkv_sizes.values())
        qkv = self.wire(f"layers.{index}.attn_qkv", self._decoder.hidden_size, outputs, self.rows)
        return self.norm(f"layers.{index}.attn_norm"), qkv

    def opening(self, multiplier: float, norm: Norm, target: Input) -> list[Step]:
        """For the start of the pass. Ask once every layer has its steps."""
        rows = self.rows.count
        return [
            *self._attention.opening_steps(),
            *(
                Step(compute_turns, self.positions, rope.frequencies(self._context), rope.magnitude, rotary, over=rows)
                for rope, rotary in self._rotaries.items()
            ),
            Step(enter_row, self.hidden, multiplier, norm, target, over=rows),
        ]

    def layer(self, index: int, cached_as: int, qkv: Wired, rows: RowSet, next_norm: Norm, target: Input) -> list[Step]:
        """`cached_as` is the layer's index in the attention's cache. `rows` are those that go on past attention."""
        decoder, name = self._decoder, f"layers.{index}"
        out = self.wire(f"{name}.attn_out", decoder.qkv_sizes["q"], decoder.hidden_size, rows)
        head_norms = [self.norm(f"{name}.{part}_norm", decoder.head_dim, decoder.qk_norm) for part in "qk"]
        sinks = self._tensors.vector(f"{name}.sinks", decoder.num_attention_heads) if decoder.sinks else None
        rotary = self._rotary(decoder.rope(index))

        def place(layer: Layer) -> Step:
            return Step(place_row, qkv.output, *head_norms, rotary, layer, over=self.rows.count)

        def join(branch: str, norm: Norm) -> Join:
            branch_norm = self.norm(f"{name}.{branch}_post_norm", present=decoder.branch_norms)
            origins = self._attention.origins(cached_as)
            return Join(self.hidden, origins, branch_norm, float(decoder.residual_multiplier), norm)

        joins = join("attn", self.norm(f"{name}.ffn_norm")), join("ffn", next_norm)
        feed_forward = self._routed if decoder.experts(index) else self._dense
        return [
            qkv.launch,
            *self._attention.steps(cached_as, decoder.attention_scale, place, out.input, rows.count, sinks),
            out.launch,
            *feed_forward(index, rows, out.output, joins, target),
        ]

    def _rotary(self, rope: Rope) -> Rotary:
        if rope not in self._rotaries:
            turns = self._wiring.buffer(f"turns {len(self._rotaries)}", 2 * rope.pairs, np.float32)
            self._rotaries[rope] = Rotary(turns, rope.pairs)
        return self._rotaries[rope]

    def _dense(self, index: int, rows: RowSet, attended: Output, joins: tuple[Join, Join], target: Input) -> list[Step]:
        width, inner = self._decoder.hidden_size, round_up(self._decoder.inner_size(index), PANEL)
        gate_up = self.wire(f"layers.{index}.ffn_gate_up", width, 2 * inner, rows)
        down = self.wire(f"layers.{index}.ffn_down", inner, width, rows)
        return [
            Step(add_and_norm_row, attended, joins[0], gate_up.input, over=rows.count),
            gate_up.launch,
            Step(gate_row, gate_up.output, self._gate, down.input, over=rows.count),
            down.launch,
            Step(add_and_norm_row, down.output, joins[1], target, over=rows.count),
        ]

    def _routed(
        self, index: int, rows: RowSet, attended: Output, joins: tuple[Join, Join], target: Input
    ) -> list[Step]:
        decoder, tensors, routes, name = self._decoder, self._tensors, self.routes, f"layers.{index}"
        width, inner, experts = decoder.hidden_size, round_up(decoder.inner_size(index), PANEL), decoder.num_experts
        weights = tensors.tensor(f"{name}.router", (experts, round_up(width, PANEL)), np.float32)
        bias = tensors.vector(f"{name}.router_bias", experts) if decoder.mlp_bias else np.zeros(experts, np.float32)
        router, groups = ExpertGate(weights, bias, experts, decoder.norm_topk_prob), RowGroups(experts)
        stacked = tensors.projection(f"{name}.experts_gate_up", width, 2 * inner, experts)
        ungrouped, gate_up = self._wiring.wire(stacked, groups).input, self.expert_wiring.wire(stacked, groups)
        stacked = tensors.projection(f"{name}.experts_down", inner, width, experts, own_inputs=True)
        down = self.expert_wiring.wire(stacked, groups)
        return [
            Step(add_and_route_row, attended, joins[0], router, routes, ungrouped, over=rows.count),
            Step(group_rows, rows.count, experts, routes, groups.table, groups.count),
            Step(spread_row, ungrouped, routes, gate_up.input, over=rows.count),
            gate_up.launch,
            Step(gate_place, gate_up.output, self._gate, routes, down.input, over=rows.count, times=routes.active),
            down.launch,
            Step(mix_and_norm_row, down.output, routes, joins[1], target, over=rows.count),
        ]
