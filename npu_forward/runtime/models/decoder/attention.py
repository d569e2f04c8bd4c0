"""Connects a decoder's layers to the attention kernel and to the sequences' caches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.pages import Layer
from npu_forward.kernels.attention.plan import WorkList
from npu_forward.kernels.attention.sealed import Sealed
from npu_forward.kernels.attention.steps import Attention, Scoring, Span
from npu_forward.kernels.program.steps import Count, Program, Step
from npu_forward.kernels.steps.projection import Input
from npu_forward.runtime.cache.pages import PagePool, SequenceCache


class Chunk(NamedTuple):
    """A sequence's next tokens."""

    tokens: Sequence[int]
    cache: SequenceCache
    wanted: int = 1  # how many of the last ones need logits
    sparse_end: int = 0  # of the prompt; see `sparse_prefill`
    scoring: Scoring | None = None


class AttentionLayers:
    def __init__(
        self,
        pool: PagePool,
        windows: Sequence[int],
        max_rows: int,
        open_pool: PagePool | None = None,
        sparse_threshold: float | None = None,
    ) -> None:
        """`windows` has each layer's sliding window, or 0. A quantised `pool` comes with one for its open blocks."""
        self._windows = windows
        sealed = Sealed(pool.sealed_as, pool.memory) if pool.sealed_as else None
        plain = (open_pool or pool).memory
        self._attention = Attention(pool.shape, plain, len(windows), max_rows, sealed, sparse_threshold)
        self._scoring: dict[Step, Callable[[], list[Step]]] = {}  # by the step that they follow

    def set_chunks(self, chunks: Sequence[Chunk]) -> None:
        spans = []
        for tokens, cache, wanted, sparse_end, scoring in chunks:
            table, sealed_table = cache.tables
            sparse_slots = sparse_end if cache.position < sparse_end else 0  # eviction makes slots start over
            spans.append(Span(len(tokens), cache.slots, table, wanted, 0, sealed_table, sparse_slots, scoring))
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
        layer, plan = self._attention.layer(index, logit_scale), self._plan(index)
        steps = [place(layer), *self._attention.steps(layer, plan, target, results, sinks)]
        self._scoring[steps[-1]] = partial(self._attention.scoring_steps, layer, plan, sinks)
        return steps

    def with_scores(self, program: Program) -> Program:
        """The same pass, for chunks that ask for scores."""
        return Program([each for step in program.steps for each in (step, *self._scoring.get(step, list)())])

    def opening_steps(self) -> list[Step]:
        """For the start of the pass. Ask once every layer has its steps."""
        return self._attention.planning_steps()

    def _plan(self, index: int) -> WorkList:
        return self._attention.plan(self._windows[index], wanted_only=index == len(self._windows) - 1)
