"""Whisper's front end: the log-mel spectrogram of a recording of any length."""

import functools
import itertools
import tempfile
from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from npu_forward.runtime.speech.config import FRAME_RATE, SAMPLE_RATE, WINDOW_FRAMES

Floats = NDArray[np.float32]

_SPAN = 400  # samples under one frame
_HOP = SAMPLE_RATE // FRAME_RATE
_HANN = np.hanning(_SPAN + 1)[:-1].astype(np.float32)
_NOTHING = -10  # levels are log10 of power
_RANGE = 8  # below the recording's peak, that features keep
_AUDIBLE = -6.5  # 16-bit dither peaks near -7, and speech at full scale near 1.5
_BYTES_IN_MEMORY = 16 << 20


def mel_filters(bins: int) -> Floats:
    """(bins, frequencies): triangles of unit area, evenly spaced on Slaney's mel scale."""
    mels = np.linspace(0, 15 + 27 * np.log(SAMPLE_RATE / 2000) / np.log(6.4), bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(_SPAN, 1 / SAMPLE_RATE)
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


@functools.cache
def _bands(bins: int) -> tuple[NDArray[np.intp], Floats]:
    """The filters without their zeros, as frequencies and weights (widest band, bins)."""
    filters = mel_filters(bins)
    frequencies = np.argsort(filters == 0, axis=1, kind="stable")[:, : np.count_nonzero(filters, axis=1).max()]
    return frequencies.T, np.take_along_axis(filters, frequencies, axis=1).T


def _levels(samples: Floats, bins: int) -> Floats:
    """Of every whole frame. No BLAS, whose sums would depend on its threads."""
    spectra = np.fft.rfft(sliding_window_view(samples, _SPAN)[::_HOP] * _HANN)
    power = np.ascontiguousarray((np.square(spectra.real) + np.square(spectra.imag)).T)
    mel = sum(power[frequencies] * weights[:, None] for frequencies, weights in zip(*_bands(bins), strict=True))
    with np.errstate(divide="ignore"):
        levels: Floats = np.maximum(np.log10(mel), _NOTHING).T
    return levels


class Spectrogram:
    """No feature is known before the whole recording's peak is, so a long one waits in a temporary file."""

    def __init__(self, bins: int) -> None:
        self._bins, self._peak, self.samples = bins, np.float32(_NOTHING), 0
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def frames(self) -> int:
        """Of real content."""
        return self.samples // _HOP

    def fill(self, chunks: Iterable[Floats]) -> None:
        waiting, has_started = np.empty(0, np.float32), False
        for chunk in itertools.chain(chunks, [np.zeros(_SPAN, np.float32)]):
            self.samples += len(chunk)
            waiting = np.concatenate([waiting, chunk])
            if len(waiting) < _SPAN:
                continue
            if not has_started:
                waiting, has_started = np.pad(waiting, (_SPAN // 2, 0), "reflect"), True
            levels = _levels(waiting, self._bins)
            self._peak = max(self._peak, levels.max())
            self._file.write(levels.tobytes())
            waiting = waiting[len(levels) * _HOP :]
        self.samples -= _SPAN

    def is_silent(self, first: int) -> bool:
        """Whether nothing in the window at frame `first` stands out from the floor or from dither."""
        levels = self._read(first, min(WINDOW_FRAMES, self.frames - first))
        return bool(levels.max() <= max(self._peak - _RANGE, _AUDIBLE))

    def window(self, first: int, *, then_silence: bool = False) -> Floats:
        """Features (WINDOW_FRAMES, bins). Past the content they are 0 or, with `then_silence`, those of silence."""
        content = WINDOW_FRAMES if then_silence else min(WINDOW_FRAMES, self.frames - first)
        features = np.zeros((WINDOW_FRAMES, self._bins), np.float32)
        features[:content] = (np.maximum(self._read(first, content), self._peak - _RANGE) + 4) / 4
        return features

    def _read(self, first: int, frames: int) -> Floats:
        levels = np.full((frames, self._bins), _NOTHING, np.float32)
        self._file.seek(first * levels.strides[0])
        self._file.readinto(levels.data)
        return levels
