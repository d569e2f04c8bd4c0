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
    first_timestamp = vocabulary.first_timestamp
    others, timestamps = logits[:first_timestamp], logits[first_timestamp:]  # views
    logits[vocabulary.suppressed] = _BANNED
    logits[vocabulary.no_timestamps] = _BANNED
    if not sampled:  # a window opens with an early timestamp
        others[:] = _BANNED
        timestamps[_LATEST_OPENING + 1 :] = _BANNED
        return

    # Timestamps come in pairs: one closes a segment, and the next opens another.
    is_timestamp = vocabulary.is_timestamp
    has_closed = is_timestamp(sampled[-1]) and len(sampled) > 1 and not is_timestamp(sampled[-2])
    has_opened = is_timestamp(sampled[-1]) and not has_closed
    if has_closed:
        logits[: vocabulary.end] = _BANNED
    elif has_opened:
        timestamps[:] = _BANNED

    # Time never runs backwards. A segment may open when the last one closed, but must close later than it opened.
    latest = next(token for token in reversed(sampled) if token >= first_timestamp)
    earliest_allowed = latest if has_closed else latest + 1
    logits[first_timestamp:earliest_allowed] = _BANNED

    # A timestamp comes next if they are together likelier than any one other token.
    if log_total(timestamps) > others.max():
        others[:] = _BANNED
