"""Which tokens may come next in a window."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.sampling import log_total

_LATEST_OPENING = 50  # timestamp steps: one second
_BANNED = -np.inf


def apply_rules(logits: NDArray[np.float32], sampled: Sequence[int], vocabulary: Vocabulary) -> None:
    """Ban, in place, what may not follow the tokens that this window has sampled so far."""
    zero = vocabulary.first_timestamp
    others, timestamps = logits[:zero], logits[zero:]
    logits[vocabulary.suppressed] = _BANNED
    logits[vocabulary.no_timestamps] = _BANNED
    if not sampled:
        others[:] = timestamps[_LATEST_OPENING + 1 :] = _BANNED
        return

    # Timestamps come in pairs: one closes a segment, and the next, which may be equal, opens another.
    has_closed = sampled[-1] >= zero and len(sampled) > 1 and sampled[-2] < zero
    if has_closed:
        logits[: vocabulary.end] = _BANNED
    elif sampled[-1] >= zero:
        timestamps[:] = _BANNED
    latest = next(token for token in reversed(sampled) if token >= zero)
    logits[zero : latest if has_closed else latest + 1] = _BANNED
    if log_total(timestamps) > others.max():
        others[:] = _BANNED
