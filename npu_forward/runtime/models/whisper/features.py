"""Whisper's front end: the log-mel spectrogram of a recording of any length."""

import functools
import itertools
import tempfile
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from npu_forward.runtime.models.whisper.config import FRAME_RATE, WINDOW_FRAMES
from npu_forward.runtime.models.whisper.pauses import AUDIBLE, opening_pause
from npu_forward.runtime.speech.options import SAMPLE_RATE

_SPAN = 400  # samples under one frame
_HOP = SAMPLE_RATE // FRAME_RATE
_HANN = np.hanning(_SPAN + 1)[:-1].astype(np.float32)
# A level is log10 of a mel bin's power.
_NOTHING = -10  # the level of pure silence
_RANGE = 8  # features keep the levels that are at most this far below the recording's peak
_BYTES_IN_MEMORY = 16 << 20


def mel_filters(bins: int) -> NDArray[np.float32]:
    """(bins, frequencies): triangles of unit area, evenly spaced on Slaney's mel scale."""
    # That scale is linear up to 1,000 Hz, which is 15 mels. Above that, 27 mels multiply the frequency by 6.4.
    highest_mel = 15 + 27 * np.log(SAMPLE_RATE / 2000) / np.log(6.4)
    mels = np.linspace(0, highest_mel, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(_SPAN, 1 / SAMPLE_RATE)
    rising = (hertz - low) / (middle - low)
    falling = (high - hertz) / (high - middle)
    triangles = np.minimum(rising, falling).clip(0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


@functools.cache
def _bands(bins: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The filters without their zeros, as frequencies and weights (widest band, bins)."""
    filters = mel_filters(bins)
    widest = np.count_nonzero(filters, axis=1).max()
    nonzero_first = np.argsort(filters == 0, axis=1, kind="stable")
    frequencies = nonzero_first[:, :widest]
    return frequencies.T, np.take_along_axis(filters, frequencies, axis=1).T


def _power(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of one channel: (frames, frequencies)."""
    spectra = np.fft.rfft(sliding_window_view(samples, _SPAN)[::_HOP] * _HANN)
    return np.asarray(np.square(spectra.real) + np.square(spectra.imag))


def _levels(channels: NDArray[np.float32], bins: int) -> NDArray[np.float32]:
    """(frames, bins), for every whole frame. It uses no matrix product, since BLAS's sums depend on its threads.

    Each frequency is taken from the channel where it is strongest. Adding the channels up would cancel a voice that
    two of them carry in opposite phase, and quieten one that only one of many has.
    """
    strongest = functools.reduce(np.maximum, map(_power, channels))
    power = np.ascontiguousarray(strongest.T)  # (frequencies, frames)
    mel = sum(power[frequencies] * weights[:, None] for frequencies, weights in zip(*_bands(bins), strict=True))
    with np.errstate(divide="ignore"):
        levels: NDArray[np.float32] = np.maximum(np.log10(mel), _NOTHING).T
    return levels


def _joined(earlier: NDArray[np.float32], later: NDArray[np.float32]) -> NDArray[np.float32]:
    """One run of samples after another. The one with fewer channels gets silent ones."""
    joined = np.zeros((max(len(earlier), len(later)), earlier.shape[1] + later.shape[1]), np.float32)
    joined[: len(earlier), : earlier.shape[1]] = earlier
    joined[: len(later), earlier.shape[1] :] = later
    return joined


class Spectrogram:
    """No feature is known before the whole recording's peak is, so a long one waits in a temporary file."""

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self._peak = np.float32(_NOTHING)
        self.samples = 0
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def frames(self) -> int:
        """How many the recording has, without padding."""
        return self.samples // _HOP

    def fill(self, chunks: Iterable[NDArray[np.float32]]) -> None:
        """Each chunk is (channels, samples), and the number of channels may change."""
        waiting = np.empty((1, 0), np.float32)  # samples that a later frame still needs
        closing_silence = np.zeros((1, _SPAN), np.float32)  # completes the last frames
        has_started = False
        for chunk in itertools.chain(chunks, [closing_silence]):
            self.samples += chunk.shape[1]
            waiting = _joined(waiting, chunk)
            if waiting.shape[1] < _SPAN:
                continue
            if not has_started:  # the first frame is centred on the first sample
                waiting = np.pad(waiting, ((0, 0), (_SPAN // 2, 0)), "reflect")
                has_started = True
            levels = _levels(waiting, self._bins)
            self._peak = max(self._peak, levels.max())
            self._file.write(levels.tobytes())
            waiting = waiting[:, len(levels) * _HOP :]
        self.samples -= _SPAN

    def after_pause(self, first: int, end: int) -> int:
        """A frame just before the sound starts, if frames `first` to `end` open with a long pause. Else `first`."""
        frames = min(end, self.frames) - first
        return first + opening_pause(self._read(first, max(frames, 0)))

    def is_silent(self, first: int) -> bool:
        """Whether nothing in the window at frame `first` stands out from the floor or from dither."""
        levels = self._read(first, min(WINDOW_FRAMES, self.frames - first))
        return bool(levels.max() <= max(float(self._peak - _RANGE), AUDIBLE))

    def window(self, first: int, *, then_silence: bool = False) -> NDArray[np.float32]:
        """Features (WINDOW_FRAMES, bins). Past the content they are 0 or, with `then_silence`, those of silence."""
        content = WINDOW_FRAMES if then_silence else min(WINDOW_FRAMES, self.frames - first)
        features = np.zeros((WINDOW_FRAMES, self._bins), np.float32)
        levels = np.maximum(self._read(first, content), self._peak - _RANGE)
        features[:content] = (levels + 4) / 4  # the scale that Whisper was trained on
        return features

    def _read(self, first: int, frames: int) -> NDArray[np.float32]:
        """Levels (frames, bins). Those past the end of the recording are silence."""
        levels = np.full((frames, self._bins), _NOTHING, np.float32)
        self._file.seek(first * levels.strides[0])
        self._file.readinto(levels.data)
        return levels
