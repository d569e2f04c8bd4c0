"""What the encoder and the decoder share: a residual stream, and the steps of a pre-norm block."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.kernel import LogitTap
from npu_forward.kernels.attention.steps import Attention
from npu_forward.kernels.program.steps import Count, Step, count
from npu_forward.kernels.steps.encoder import Columns, activate_row, norm_row, place_row
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.models.whisper.config import WhisperConfig
from npu_forward.runtime.models.wiring import RowSet, Wired, Wiring

ABSENT = -1  # in `Columns`: the projection has no queries, or no keys and values


class Block(NamedTuple):
    """Steps that start by norming the residual stream, and the launch whose result is still to be added to it."""

    steps: list[Step]
    branch: Wired


class Stack:
    def __init__(self, pack: Pack, whisper: WhisperConfig, wiring: Wiring, rows: RowSet) -> None:
        self._pack, self._wiring, self._rows = pack, wiring, rows
        self._width, self._logit_scale = whisper.d_model, whisper.head_size**-0.5
        self.hidden: NDArray[np.float32] = wiring.buffer("hidden", self._width, np.float32)

    def wire(self, name: str, inputs: int, outputs: int, rows: RowSet | None = None) -> Wired:
        return self._wiring.wire(self._pack.projection(name, inputs, outputs), (rows or self._rows).groups)

    def project(
        self, name: str, outputs: int, branch: Wired | None, rows: RowSet | None = None, skipped: Count | None = None
    ) -> Block:
        """Add `branch` to the stream, norm it and launch `name`, on `rows` rows after the first `skipped`."""
        wired = self.wire(name, self._width, outputs, rows)
        gain = self._pack.vector(f"{name}.gain", self._width)
        addend = branch.output if branch else None
        skipped = count() if skipped is None else skipped
        norm = Step(norm_row, addend, self.hidden, skipped, gain, wired.input, over=(rows or self._rows).count)
        return Block([norm, wired.launch], wired)

    def place(self, projected: Wired, columns: Columns, attention: Attention, index: int) -> Step:
        """The step that hands a projection's queries to attention, and writes its keys and values to the cache."""
        layer = attention.layer(index, self._logit_scale)
        return Step(place_row, projected.output, columns, layer, over=self._rows.count)

    def self_attention(self, name: str, branch: Wired | None, attention: Attention, index: int) -> Block:
        qkv = self.project(f"{name}.attn_qkv", 3 * self._width, branch)
        return self._attend(qkv, Columns(0, self._width), f"{name}.attn_out", attention, index, None)

    def cross_attention(
        self, name: str, branch: Wired, attention: Attention, index: int, tap: LogitTap | None
    ) -> Block:
        queries = self.project(f"{name}.cross_q", self._width, branch)
        return self._attend(queries, Columns(0, ABSENT), f"{name}.cross_out", attention, index, tap)

    def feed_forward(self, name: str, branch: Wired, inner: int) -> Block:
        steps, up = self.project(f"{name}.ffn_up", inner, branch)
        down = self.wire(f"{name}.ffn_down", inner, self._width)
        return Block([*steps, Step(activate_row, up.output, down.input, over=self._rows.count), down.launch], down)

    def _attend(
        self, entry: Block, columns: Columns, out_name: str, attention: Attention, index: int, tap: LogitTap | None
    ) -> Block:
        out = self.wire(out_name, self._width, self._width)
        layer = attention.layer(index, self._logit_scale)
        attending = attention.steps(layer, attention.plan(), out.input, self._rows.count, tap=tap)
        placing = self.place(entry.branch, columns, attention, index)
        return Block([*entry.steps, placing, *attending, out.launch], out)
