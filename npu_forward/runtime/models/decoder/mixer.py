"""The part of a layer that looks at earlier tokens, and so has state for each sequence."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.attention.steps import Scoring
from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.steps.projection import Output
from npu_forward.runtime.cache.pages import SequenceCache
from npu_forward.runtime.models.decoder.parts import Parts
from npu_forward.runtime.models.wiring import RowSet, Wired


class Chunk(NamedTuple):
    """A sequence's next tokens."""

    tokens: Sequence[int]
    cache: SequenceCache
    wanted: int = 1  # how many of the last ones need logits
    sparse_end: int = 0  # the prompt attends sparsely up to this position; see `sparse_prefill`
    scoring: Scoring | None = None


class Mixed(NamedTuple):
    """A mixer's part of one layer."""

    steps: list[Step]  # all that follows the entry's launch. The last is the launch that gives `output`.
    output: Output  # to be added to the residual stream
    origins: NDArray[np.int64]  # the row of the pass behind each row of the output


class Mixer(Protocol):
    """One mixer serves all the layers of its kind. The rest of a layer is the same for every kind."""

    def entry(self, parts: Parts, layer: int) -> Wired:
        """The launch that reads the layer's normed input."""

    def mix(self, parts: Parts, layer: int, entry: Wired, results: RowSet) -> Mixed:
        """Every row of the pass updates the state. In the last layer, only the wanted rows have `results`."""

    def opening_steps(self, parts: Parts) -> list[Step]:
        """The steps that run before the first layer. Call this after `mix` has been called for every layer."""

    def new_state(self) -> SequenceCache:
        """For a sequence that has no tokens yet. Its owner truncates and releases it."""

    def begin_pass(self, chunks: Sequence[Chunk]) -> None:
        """Make room in these sequences' states, and point the steps at them."""

    def end_pass(self, chunks: Sequence[Chunk]) -> None:
        """The pass has run, so the states now hold the chunks' tokens."""
