"""Whisper's decoder: one sequence of tokens, attending to an encoded window."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.attention.kernel import LogitTap
from npu_forward.kernels.attention.steps import Span
from npu_forward.kernels.program.buffers import round_up, zeros
from npu_forward.kernels.program.steps import Program, Step, count
from npu_forward.kernels.steps.projection import scaling_step
from npu_forward.kernels.vector.types import LANES
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.cache.pages import SequenceCache
from npu_forward.runtime.device.device import Lease
from npu_forward.runtime.models.batch_check import compare_rows
from npu_forward.runtime.models.whisper.config import WINDOW_POSITIONS, WhisperConfig
from npu_forward.runtime.models.whisper.encoder import attention_over, whole_cache
from npu_forward.runtime.models.whisper.stack import Stack
from npu_forward.runtime.models.wiring import RowSet, Wiring


class WhisperDecoder:
    def __init__(self, pack: Pack, whisper: WhisperConfig, lease: Lease, window: SequenceCache, checks: bool) -> None:
        """`window` is the encoder's cache. With `checks`, each pass of several rows is also computed row by row."""
        self._checks = checks
        self._pack, self._whisper, self._lease, self._window = pack, whisper, lease, window
        self.capacity = capacity = whisper.max_target_positions
        self._embedding = pack.tensor("embedding", (whisper.vocab_size, whisper.d_model))
        self._positions = np.asarray(pack.tensor("decoder.positions", (capacity, whisper.d_model)), np.float32)
        self._cache = whole_cache(whisper, capacity)
        self._cache.reserve(capacity)
        self._own = attention_over(self._cache, capacity)
        self._cross = attention_over(window, capacity)
        self._rows = RowSet()
        self._wanted = RowSet()  # the last rows, which alone go through the head
        self._skipped = count()  # the rows before those
        self._stack = Stack(pack, whisper, Wiring(capacity), self._rows)
        self.program, self._logits = self._build({})

    def run(self, tokens: Sequence[int], first: int, wanted: int = 1, tapped: bool = False) -> NDArray[np.float32]:
        """Put `tokens` at positions from `first` on, and return the logits of the last `wanted` of them.

        The next pass overwrites the result. A `tapped` pass also fills `alignment_logits`.
        """
        if first + len(tokens) > self.capacity:
            raise ValueError(f"{first + len(tokens)} tokens do not fit the decoder's {self.capacity} positions")
        if self._checks and len(tokens) > 1:
            self._check(tokens, first)
        return self._pass(self._tapped_program if tapped else self.program, tokens, first, wanted)

    def _check(self, tokens: Sequence[int], first: int) -> None:
        with self._lease.device.turns.take(), self._lease.launcher.unrecorded():
            batched = self._pass(self.program, tokens, first, len(tokens)).copy()
            alone = np.empty_like(batched)
            for row, token in enumerate(tokens):
                alone[row] = self._pass(self.program, [token], first + row, 1)[0]
        if mismatch := compare_rows(alone.view(np.uint32), batched.view(np.uint32)):
            raise mismatch

    def _pass(self, program: Program, tokens: Sequence[int], first: int, wanted: int) -> NDArray[np.float32]:
        rows = len(tokens)
        embedded = self._embedding.take(tokens, axis=0)
        np.add(embedded, self._positions[first : first + rows], out=self._stack.hidden[:rows])
        self._rows.set(rows)
        self._wanted.set(wanted)
        self._skipped[0] = rows - wanted
        self._own.set_spans([Span(rows, first, self._cache.table, wanted)])
        self._cross.set_spans([Span(rows, 0, self._window.table, wanted, keys=WINDOW_POSITIONS)])
        self._lease.run(program)
        return self._logits[:wanted]

    @cached_property
    def alignment_heads(self) -> list[tuple[int, int]]:
        """(layer, head) pairs: the checkpoint's, or else every head in the upper half of the layers."""
        layers, heads = self._whisper.decoder_layers, self._whisper.heads
        every = [[layer, head] for layer in range(layers) for head in range(heads)]
        upper_half = [[layer, head] for layer, head in every if layer >= layers // 2]
        given = self._pack.manifest.generation_config.get("alignment_heads") or upper_half
        if not isinstance(given, list) or any(pair not in every for pair in given):
            raise ModelError("alignment_heads in generation_config.json names a head that the model does not have")
        return [(layer, head) for layer, head in every if [layer, head] in given]

    @cached_property
    def alignment_logits(self) -> NDArray[np.float32]:
        """Base-2 cross-attention logits: (rows, alignment heads, positions rounded up to whole vectors)."""
        return zeros((self.capacity, len(self.alignment_heads), round_up(WINDOW_POSITIONS, LANES)), np.float32)

    @cached_property
    def _tapped_program(self) -> Program:
        """The same pass, in which attention also writes the alignment heads' logits."""
        taps: dict[int, LogitTap] = {}  # by layer
        _, tapped_heads, stride = self.alignment_logits.shape
        for place, (layer, head) in enumerate(self.alignment_heads):
            if layer not in taps:
                places = np.full(self._whisper.heads, -1, np.int64)  # -1 for a head that is not tapped
                taps[layer] = LogitTap(self.alignment_logits, places, tapped_heads, stride)
            taps[layer].places[head] = place
        program, _ = self._build(taps)
        return program

    def _build(self, taps: dict[int, LogitTap]) -> tuple[Program, NDArray[np.float32]]:
        """A pass's program, and the array that it writes the logits to."""
        whisper, stack = self._whisper, self._stack
        steps: list[Step] = []
        branch = None
        for index in range(whisper.decoder_layers):
            name = f"decoder.{index}"
            attending, branch = stack.self_attention(name, branch, self._own, index)
            listening, branch = stack.cross_attention(name, branch, self._cross, index, taps.get(index))
            feeding, branch = stack.feed_forward(name, branch, whisper.decoder_ffn_dim)
            steps += attending + listening + feeding
        projecting, head = stack.project("head", whisper.vocab_size, branch, self._wanted, self._skipped)
        logits = head.output.sums.view(np.float32)  # the int32 sums are scaled in place
        steps += [*projecting, scaling_step(head.output, logits, self._wanted.count)]
        program = Program(self._own.planning_steps() + self._cross.planning_steps() + steps)
        return program, logits[:, : whisper.vocab_size]
