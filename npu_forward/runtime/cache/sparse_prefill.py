"""Which part of a prompt attends sparsely.

All the queries of a sparse block choose its keys together. So a pass must not end inside one, and the prefix cache may
reuse a part of one only if all its tokens match.
"""

from collections.abc import Sequence

from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import BLOCK
from npu_forward.kernels.attention.plan import SPARSE_BLOCK
from npu_forward.kernels.attention.sparse import MAX_SLOTS

DENSE_TAIL = 100  # tokens at the end of a prompt that always see everything


def sparse_end(prompt_tokens: int, scoring_window: int = 0) -> int:
    """The position at which the dense tail begins, or 0 if the whole prompt is dense."""
    end = (prompt_tokens - max(DENSE_TAIL, scoring_window)) // SPARSE_BLOCK * SPARSE_BLOCK
    if end > MAX_SLOTS:
        raise InputError(f"sparse_prefill takes prompts of up to {MAX_SLOTS} tokens; this one has {prompt_tokens}")
    return end if end > 2 * SPARSE_BLOCK else 0  # the first two blocks have nothing to leave out


def whole_blocks(position: int, rows: int, end: int) -> int:
    """How many of these rows a chunk can take without ending inside a sparse block."""
    return rows if position + rows >= end else rows // SPARSE_BLOCK * SPARSE_BLOCK


def prefix_labels(prompt: Sequence[int], end: int) -> list[int]:
    """What the prefix cache must compare in place of the sparse tokens.

    A cache block is half of a sparse block and depends on the other half, so each label holds a token of both.
    No label equals a token id, which makes the point where the dense tail begins part of the key.
    """
    labels = []
    for position in range(end):
        partner = prompt[position ^ BLOCK]  # at the same place in the other half
        labels.append((partner + 1) << 32 | prompt[position])
    return labels
