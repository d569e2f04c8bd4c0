"""A whole decoder, as the list of steps that every pass walks."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.program.steps import Program
from npu_forward.kernels.steps.projection import scaling_step
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.models.decoder.layers import Layers
from npu_forward.runtime.models.decoder.mixer import Chunk, Mixer
from npu_forward.runtime.models.decoder.parts import Parts
from npu_forward.runtime.models.wiring import RowSet, Wiring


class DecoderProgram:
    """Call `begin_pass`, run `program`, call `end_pass`, and read `logits`.

    After the last layer has updated its state, only the wanted rows go on, packed together.
    """

    def __init__(self, pack: Pack, decoder: DecoderConfig, mixers: Mapping[int, Mixer], wiring: Wiring) -> None:
        self._embedding = pack.embedding("embedding", decoder.vocab_size, decoder.hidden_size)
        self._parts = parts = Parts(pack, decoder, wiring)
        self._wanted = RowSet()
        layers = Layers(parts, mixers)
        self._mixers = layers.mixers

        # Each layer ends by norming its result for the next launch: the next layer's entry, or the head.
        layer_count = decoder.num_hidden_layers
        head = parts.wire("head", decoder.hidden_size, decoder.vocab_size, self._wanted)
        entries = [layers.entry(index) for index in range(layer_count)]
        entries.append((parts.norm("final_norm"), head))
        steps = []
        for index in range(layer_count):
            _, entry = entries[index]
            next_norm, next_entry = entries[index + 1]
            rows = self._wanted if index == layer_count - 1 else parts.rows
            steps += layers.layer(index, entry, rows, next_norm, next_entry.input)

        output, divisor = head.output, np.float32(decoder.logits_scaling)
        scaled = output._replace(column_scales=output.column_scales / divisor, bias=output.bias / divisor)
        logits = output.sums.view(np.float32)  # each logit takes the place of its sum
        steps += [head.launch, scaling_step(scaled, logits, self._wanted.count)]
        self.logits: NDArray[np.float32] = logits[:, : decoder.vocab_size]

        first_norm, first_entry = entries[0]
        opening = layers.opening(decoder.embedding_scale, first_norm, first_entry.input)
        self.program = Program(opening + steps)

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            positions += range(chunk.cache.position, chunk.cache.position + len(chunk.tokens))
        parts, rows = self._parts, len(tokens)
        parts.hidden[:rows, : parts.decoder.hidden_size] = self._embedding.rows(tokens)
        parts.positions[:rows] = positions
        parts.rows.set(rows)
        self._wanted.set(sum(chunk.wanted for chunk in chunks))
        for mixer in self._mixers:
            mixer.begin_pass(chunks)

    def end_pass(self, chunks: Sequence[Chunk]) -> None:
        for mixer in self._mixers:
            mixer.end_pass(chunks)
