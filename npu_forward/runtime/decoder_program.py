"""A decoder's maths, as the list of steps that every pass walks."""

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.pages import Layer
from npu_forward.kernels.buffers import round_up
from npu_forward.kernels.host import Norm, add_and_norm_row, gate_row, norm_row
from npu_forward.kernels.program import Program, Step
from npu_forward.kernels.projection import scale_row
from npu_forward.kernels.rotary import Rotary, compute_turns, place_row
from npu_forward.kernels.weights import PANEL
from npu_forward.packs.pack import Pack
from npu_forward.runtime.attention_layers import AttentionLayers
from npu_forward.runtime.families.decoder import Decoder
from npu_forward.runtime.wiring import RowSet, Wired, Wiring


class DecoderProgram:
    """Fill in `hidden`, `positions`, `rows`, `wanted` and the attention's spans; run `program`; read `logits`.

    After the last layer has stored its keys and values, only the wanted rows go on, packed together.
    """

    def __init__(self, pack: Pack, decoder: Decoder, attention: AttentionLayers, wiring: Wiring, context: int) -> None:
        self._pack, self._decoder, self._attention, self._wiring = pack, decoder, attention, wiring
        self.embedding = pack.tensor("embedding", (decoder.vocab_size, decoder.hidden_size))
        self.rows, self.wanted = RowSet(), RowSet()
        self.hidden = wiring.buffer("hidden", round_up(decoder.hidden_size, PANEL), np.float32)
        self.positions = wiring.buffer("positions", 1, np.int64)[:, 0]
        self._rotary = Rotary(wiring.buffer("turns", decoder.head_dim, np.float32), decoder.head_dim // 2)

        layers = range(decoder.num_hidden_layers)
        qkv_width = (decoder.num_attention_heads + 2 * decoder.num_key_value_heads) * decoder.head_dim
        # Each layer ends by norming its result for the next launch: the next layer's Q/K/V, or the head.
        entries = [
            self._wire(f"layers.{layer}.attn_qkv", decoder.hidden_size, qkv_width, self.rows) for layer in layers
        ]
        entries.append(head := self._wire("head", decoder.hidden_size, decoder.vocab_size, self.wanted))
        norms = [*(self._norm(f"layers.{layer}.attn_norm") for layer in layers), self._norm("final_norm")]
        steps = [
            Step(compute_turns, self.positions, decoder.frequencies(context), 1.0, self._rotary, over=self.rows.count),
            Step(norm_row, self.hidden, norms[0], entries[0].input, over=self.rows.count),
        ]
        for layer in layers:
            steps += self._layer(layer, entries[layer], norms[layer + 1], entries[layer + 1])
        logits = head.output.sums.view(np.float32)
        steps += [head.launch, Step(scale_row, head.output, logits, over=self.wanted.count)]
        self.logits: NDArray[np.float32] = logits[:, : decoder.vocab_size]
        self.program = Program(attention.opening_steps() + steps)

    def _wire(self, name: str, inputs: int, outputs: int, rows: RowSet) -> Wired:
        return self._wiring.wire(self._pack.projection(name, inputs, outputs), rows.groups)

    def _norm(self, name: str) -> Norm:
        width = self._decoder.hidden_size
        return Norm(self._pack.vector(name, width), width, self._decoder.rms_norm_eps)

    def _layer(self, index: int, qkv: Wired, next_norm: Norm, next_entry: Wired) -> list[Step]:
        decoder, name = self._decoder, f"layers.{index}"
        is_last = index == decoder.num_hidden_layers - 1
        rows = self.wanted if is_last else self.rows
        width, inner = decoder.hidden_size, round_up(decoder.intermediate_size, PANEL)
        out = self._wire(f"{name}.attn_out", decoder.num_attention_heads * decoder.head_dim, width, rows)
        gate_up = self._wire(f"{name}.ffn_gate_up", width, 2 * inner, rows)
        down = self._wire(f"{name}.ffn_down", inner, width, rows)
        origins = self._attention.origins(index)

        def place(layer: Layer) -> Step:
            return Step(place_row, qkv.output, self._rotary, layer, over=self.rows.count)

        def add_and_norm(branch: Wired, norm: Norm, following: Wired) -> Step:
            return Step(add_and_norm_row, branch.output, self.hidden, origins, norm, following.input, over=rows.count)

        return [
            qkv.launch,
            *self._attention.steps(index, decoder.head_dim**-0.5, place, out.input, rows.count),
            out.launch,
            add_and_norm(out, self._norm(f"{name}.ffn_norm"), gate_up),
            gate_up.launch,
            Step(gate_row, gate_up.output, down.input, over=rows.count),
            down.launch,
            add_and_norm(down, next_norm, next_entry),
        ]
