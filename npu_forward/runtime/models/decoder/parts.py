"""What a decoder's steps are built from: its tensors, and the buffers that all its layers share."""

import numpy as np

from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.buffers import round_up
from npu_forward.kernels.steps.decoder import Norm
from npu_forward.packs.format.pack import Tensors
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.models.wiring import RowSet, Wired, Wiring

_NO_NORM = Norm(np.zeros(0, np.float32), 0, 0.0)


class Parts:
    """Before a pass, fill in `hidden`, `positions` and `rows`."""

    def __init__(self, tensors: Tensors, decoder: DecoderConfig, wiring: Wiring) -> None:
        self.tensors, self.decoder, self.wiring = tensors, decoder, wiring
        self.rows = RowSet()
        self.hidden = wiring.buffer("hidden", round_up(decoder.hidden_size, PANEL), np.float32)
        self.positions = wiring.buffer("positions", 1, np.int64)[:, 0]

    def wire(self, name: str, inputs: int, outputs: int, rows: RowSet) -> Wired:
        return self.wiring.wire(self.tensors.projection(name, inputs, outputs), rows.groups)

    def norm(self, name: str, width: int | None = None, present: bool = True) -> Norm:
        """The norm of this name, as wide as the model by default. One that is not `present` is skipped."""
        if not present:
            return _NO_NORM
        width = width or self.decoder.hidden_size
        return Norm(self.tensors.vector(name, width), width, float(self.decoder.rms_norm_eps))
