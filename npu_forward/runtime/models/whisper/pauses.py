"""Finds where a sound begins after a long pause. The model would time its words from the start of the pause."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from npu_forward.runtime.models.whisper.config import FRAME_RATE

# Levels are log10 of power.
AUDIBLE = -6.5  # 16-bit dither peaks near -7, and speech at full scale near 1.5
_ONSET_RISE = 0.6  # a sound begins where it is 6 dB above the background
_CLEAR_CHANGE = 1.2  # 12 dB; speech changes by more than this in any second, and room noise by less

# These are in frames.
_LONG_PAUSE = FRAME_RATE  # the model cannot put a window's first timestamp later than this
_RUN_UP = FRAME_RATE // 5  # kept before a sound, for its soft beginning
_SMOOTHING = 11  # loudness is the median of this many, so that a click of up to 50 ms does not count


def opening_pause(levels: NDArray[np.float32]) -> int:
    """How many frames of `levels` (frames, mel bins) to skip: 0, unless they open with silence or steady noise."""
    if len(levels) <= _LONG_PAUSE:
        return 0
    power = np.power(10, levels).sum(axis=1)
    loudness = np.log10(np.median(sliding_window_view(power, _SMOOTHING), axis=1))
    loudness = np.maximum(loudness, AUDIBLE)
    # Recorders and codecs often put a moment of pure silence before the room's noise, so each may be the background.
    sound_starts = int(np.argmax(loudness > AUDIBLE))
    candidates = [sound_starts + _SMOOTHING, 0] if sound_starts else [0]
    for background_starts in candidates:
        onset = _onset_after_steady_background(loudness[background_starts:])
        if onset is not None:
            return background_starts + onset - _RUN_UP
    return 0


def _onset_after_steady_background(loudness: NDArray[np.float32]) -> int | None:
    if len(loudness) <= _LONG_PAUSE:
        return None
    opening = loudness[:_LONG_PAUSE]
    background = np.median(opening)
    is_steady = np.ptp(opening) < _CLEAR_CHANGE
    if not is_steady or loudness.max() < background + _CLEAR_CHANGE:
        return None
    onset = int(np.argmax(loudness > background + _ONSET_RISE))
    return onset if onset > _LONG_PAUSE else None
