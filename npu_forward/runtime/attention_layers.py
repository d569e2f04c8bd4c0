"""Connects a decoder's layers to the attention kernel and to the sequences' caches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.pages import Layer
from npu_forward.kernels.attention.plan import Plan
from npu_forward.kernels.attention.steps import Attention, Span
from npu_forward.kernels.program import Count, Step
from npu_forward.kernels.projection import Input
from npu_forward.runtime.kv_cache import PagePool, SequenceCache


class Chunk(NamedTuple):
    """A sequence's next tokens."""

    tokens: Sequence[int]
    cache: SequenceCache
    wanted: int = 1  # how many of the last ones need logits


class AttentionLayers:
    def __init__(self, pool: PagePool, windows: Sequence[int], max_rows: int) -> None:
        """`windows` has each layer's sliding window, or 0."""
        self._windows = windows
        self._attention = Attention(pool.shape, pool.memory, len(windows), max_rows)

    def set_chunks(self, chunks: Sequence[Chunk]) -> None:
        spans = [Span(len(tokens), cache.slots, cache.table, wanted) for tokens, cache, wanted in chunks]
        self._attention.set_spans(spans)

    def origins(self, index: int) -> NDArray[np.int64]:
        """The row of the pass behind each of a layer's results. The last layer has results for wanted rows only."""
        origins: NDArray[np.int64] = self._plan(index).origins
        return origins

    def steps(
        self,
        index: int,
        logit_scale: float,
        place: Callable[[Layer], Step],
        target: Input,
        results: Count,
        sinks: NDArray[np.float32] | None = None,
    ) -> list[Step]:
        """`place` makes the step that stores the layer's queries, keys and values."""
        layer = self._attention.layer(index, logit_scale)
        return [place(layer), *self._attention.steps(layer, self._plan(index), target, results, sinks)]

    def opening_steps(self) -> list[Step]:
        """For the start of the pass. Ask once every layer has its steps."""
        return self._attention.planning_steps()

    def _plan(self, index: int) -> Plan:
        return self._attention.plan(self._windows[index], wanted_only=index == len(self._windows) - 1)
