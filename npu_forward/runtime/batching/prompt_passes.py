"""Passes over a whole prompt that generate nothing: for its logits, or for its attention scores."""

import numbers
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import BLOCK
from npu_forward.kernels.attention.scores import CERTAINTY, MAX_MASS
from npu_forward.kernels.attention.steps import Scoring
from npu_forward.progress import track
from npu_forward.runtime.batching.batcher import Batcher
from npu_forward.runtime.cache.pages import MAX_ROWS, blocks_for
from npu_forward.runtime.cache.sparse_prefill import sparse_end
from npu_forward.runtime.models.decoder.batch_check import check_batch
from npu_forward.runtime.models.decoder.mixer import Chunk


def prompt_scores(batcher: Batcher, ids: Sequence[int], window: int | None) -> NDArray[np.float32]:
    """The attention that each token gets from the prompt's last ones."""
    forward = batcher.forward
    forward.limits.check_prompt(ids)
    if window is not None and (not isinstance(window, numbers.Integral) or window < 0):
        raise InputError(f"window is a number of tokens, 0 or more, not {window!r}")
    window = min(1 if window is None else int(window), len(ids))
    most = MAX_MASS // forward.decoder.num_attention_heads  # or else the integer sums would overflow
    if window > most:
        raise InputError(f"window is at most {most} tokens for this model")
    mass = np.zeros((forward.layers, blocks_for(len(ids)) * BLOCK), np.int64)
    cache = forward.new_cache()
    dense_from = sparse_end(len(ids), window) if forward.is_sparse else 0
    batcher.make_room(cache.pages_needed(len(ids)))
    try:
        starts = range(0, len(ids), MAX_ROWS) if window else range(0)
        first_scoring = len(ids) - window
        for start in track(starts, "reading the prompt"):
            tokens = ids[start : start + MAX_ROWS]
            scoring_rows = start + len(tokens) - first_scoring
            scoring = Scoring(mass, scoring_rows) if scoring_rows > 0 else None
            forward.run([Chunk(tokens, cache, 0, dense_from, scoring)])
    finally:
        cache.release()
    return (mass[:, : len(ids)] / CERTAINTY).astype(np.float32)


def prompt_logits(batcher: Batcher, ids: Sequence[int]) -> Iterator[NDArray[np.float32]]:
    """The logits of every position, a pass at a time. Each array is overwritten by the next pass."""
    forward = batcher.forward
    forward.limits.require_causal("the logits of a whole prompt")
    forward.limits.check_prompt(ids)
    cache = forward.new_cache()
    batcher.make_room(cache.pages_needed(len(ids)))
    try:
        for start in track(range(0, len(ids), MAX_ROWS), "reading the prompt"):
            tokens = ids[start : start + MAX_ROWS]
            chunk = Chunk(tokens, cache, len(tokens))
            if batcher.checks:
                [mismatch] = check_batch(forward, [chunk])
                if mismatch:
                    raise mismatch
            yield forward.run([chunk])
    finally:
        cache.release()
