"""`NPU_BATCH_CHECK`: computes every row of a pass alone too, and compares the logits bit for bit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from npu_forward.errors import BatchCheckError
from npu_forward.runtime.models.batch_check import compare_rows
from npu_forward.runtime.models.decoder.forward import ForwardPass
from npu_forward.runtime.models.decoder.mixer import Chunk


def check_batch(forward: ForwardPass, chunks: Sequence[Chunk]) -> list[BatchCheckError | None]:
    """Each chunk's mismatch, if any. Call it before the real pass: it leaves caches, costs and counts as they were."""
    if sum(len(chunk.tokens) for chunk in chunks) == 1:
        return [None]
    with forward.lease.launcher.unrecorded():
        with _on_trial(chunks) as trials:
            batched = forward.run(trials).copy()
        alone = np.empty_like(batched)
        with _on_trial(chunks) as trials:
            singles = (Chunk([token], trial.cache) for trial in trials for token in trial.tokens)
            for row, single in enumerate(singles):
                alone[row] = forward.run([single])[0]
    mismatches = []
    first = 0
    for chunk in chunks:
        rows = slice(first, first + len(chunk.tokens))
        mismatches.append(compare_rows(alone[rows].view(np.uint32), batched[rows].view(np.uint32)))
        first = rows.stop
    return mismatches


@contextmanager
def _on_trial(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    """The same tokens on borrowed caches, with every row wanted."""
    trials = [Chunk(chunk.tokens, chunk.cache.borrow(), len(chunk.tokens)) for chunk in chunks]
    try:
        yield trials
    finally:
        for trial in trials:
            trial.cache.release()
