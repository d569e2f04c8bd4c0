"""A whole decoder, as the list of steps that every pass walks."""

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.program.steps import Program, Step
from npu_forward.kernels.steps.projection import scale_row
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.models.decoder.attention import AttentionLayers
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.models.decoder.layers import DecoderSteps
from npu_forward.runtime.models.wiring import RowSet, Wiring


class DecoderProgram:
    """Fill in `hidden`, `positions`, `rows`, `wanted` and the attention's spans; run `program`; read `logits`.

    After the last layer has stored its keys and values, only the wanted rows go on, packed together.
    """

    def __init__(
        self, pack: Pack, decoder: DecoderConfig, attention: AttentionLayers, wiring: Wiring, context: int
    ) -> None:
        self.embedding = pack.tensor("embedding", (decoder.vocab_size, decoder.hidden_size))
        parts = DecoderSteps(pack, decoder, attention, wiring, context)
        self.hidden, self.positions, self.rows, self.wanted = parts.hidden, parts.positions, parts.rows, RowSet()

        # Each layer ends by norming its result for the next launch: the next layer's Q/K/V, or the head.
        layers = range(decoder.num_hidden_layers)
        head = parts.wire("head", decoder.hidden_size, decoder.vocab_size, self.wanted)
        norms, entries = zip(*map(parts.entry, layers), (parts.norm("final_norm"), head), strict=True)
        steps = []
        for index in layers:
            rows = self.wanted if index == layers[-1] else self.rows
            steps += parts.layer(index, index, entries[index], rows, norms[index + 1], entries[index + 1].input)
        output, divisor = head.output, np.float32(decoder.logits_scaling)
        scaled = output._replace(column_scales=output.column_scales / divisor, bias=output.bias / divisor)
        logits = head.output.sums.view(np.float32)
        steps += [head.launch, Step(scale_row, scaled, logits, over=self.wanted.count)]
        self.logits: NDArray[np.float32] = logits[:, : decoder.vocab_size]
        self.program = Program(parts.opening(decoder.embedding_scale, norms[0], entries[0].input) + steps)
