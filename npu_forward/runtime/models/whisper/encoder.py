"""Whisper's encoder: from a window's features to the keys and values that the decoder attends to."""

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.pages import HeadShape
from npu_forward.kernels.attention.steps import Attention, Span
from npu_forward.kernels.program.buffers import zeros
from npu_forward.kernels.program.steps import Program, Step
from npu_forward.kernels.steps.encoder import Columns, activate_frame, patch_row
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.cache.pages import PagePool, SequenceCache, blocks_for
from npu_forward.runtime.device.device import Lease
from npu_forward.runtime.models.whisper.config import (
    FRAMES_PER_POSITION,
    TAPS,
    WINDOW_FRAMES,
    WINDOW_POSITIONS,
    WhisperConfig,
)
from npu_forward.runtime.models.whisper.stack import ABSENT, Stack
from npu_forward.runtime.models.wiring import RowSet, Wiring


def whole_cache(whisper: WhisperConfig, slots: int) -> SequenceCache:
    """A cache for every decoder layer, on a pool of its own."""
    shape = HeadShape.of(whisper.heads, whisper.heads, whisper.head_size)
    return SequenceCache(PagePool(shape, blocks_for(slots) * whisper.decoder_layers), whisper.decoder_layers)


def attention_over(cache: SequenceCache, max_rows: int) -> Attention:
    return Attention(cache.pool.shape, cache.pool.memory, cache.table.shape[1], max_rows)


def _row_set(rows: int) -> RowSet:
    row_set = RowSet()
    row_set.set(rows)
    return row_set


class WhisperEncoder:
    def __init__(self, pack: Pack, whisper: WhisperConfig, lease: Lease) -> None:
        self._lease = lease
        self.cache = whole_cache(whisper, WINDOW_POSITIONS)
        self.cache.reserve(WINDOW_POSITIONS)
        attention = attention_over(self.cache, WINDOW_POSITIONS)
        attention.set_spans([Span(WINDOW_POSITIONS, 0, self.cache.table, 0, keys=WINDOW_POSITIONS)])
        # A row of zeros lies before the features and another after them, as the convolution's padding.
        self._features = zeros((WINDOW_FRAMES + TAPS - 1, whisper.num_mel_bins), np.float32)
        self._is_encoded = False
        stack = Stack(pack, whisper, Wiring(WINDOW_FRAMES), _row_set(WINDOW_POSITIONS))

        steps = self._convolutions(pack, whisper, stack)
        branch = None
        for index in range(whisper.encoder_layers):
            # Each layer's own keys and values borrow the first column of the cache, which is filled last.
            attending, branch = stack.self_attention(f"encoder.{index}", branch, attention, 0)
            feeding, branch = stack.feed_forward(f"encoder.{index}", branch, whisper.encoder_ffn_dim)
            steps += attending + feeding
        for index in range(whisper.decoder_layers):
            projecting, keys_values = stack.project(f"decoder.{index}.cross_kv", 2 * whisper.d_model, branch)
            steps += [*projecting, stack.place(keys_values, Columns(ABSENT, 0), attention, index)]
            branch = None  # the encoder's last branch is added to the stream only once
        self.program = Program(attention.planning_steps() + steps)

    def encode(self, features: NDArray[np.float32]) -> None:
        """Fill `cache` from features (WINDOW_FRAMES, mel bins), unless it holds theirs already."""
        if not (self._is_encoded and np.array_equal(features, self._features[1:-1])):
            self._is_encoded = False
            self._features[1:-1] = features
            self._lease.run(self.program)
            self._is_encoded = True

    def forget(self) -> None:
        self._is_encoded = False

    def _convolutions(self, pack: Pack, whisper: WhisperConfig, stack: Stack) -> list[Step]:
        """Each convolution is a launch, whose rows are `TAPS` neighbouring frames laid side by side."""
        bins, width = whisper.num_mel_bins, whisper.d_model
        first = stack.wire("encoder.conv1", TAPS * bins, width, _row_set(WINDOW_FRAMES))
        second = stack.wire("encoder.conv2", TAPS * width, width)
        frames = zeros((WINDOW_FRAMES + TAPS - 1, width), np.float32)
        positions = np.asarray(pack.tensor("encoder.positions", (WINDOW_POSITIONS, width)), np.float32)
        return [
            Step(patch_row, self._features, bins, TAPS * bins, first.input, times=WINDOW_FRAMES),
            first.launch,
            Step(activate_frame, first.output, None, frames[1:], times=WINDOW_FRAMES),
            Step(patch_row, frames, FRAMES_PER_POSITION * width, TAPS * width, second.input, times=WINDOW_POSITIONS),
            second.launch,
            Step(activate_frame, second.output, positions, stack.hidden, times=WINDOW_POSITIONS),
        ]
