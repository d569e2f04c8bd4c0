"""From a recording in any format to samples at 16 kHz, a few seconds at a time. Its channels are kept apart."""

import itertools
import os
from collections.abc import Generator, Iterator
from typing import IO, Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.paths import user_path
from npu_forward.runtime.speech.options import SAMPLE_RATE
from npu_forward.runtime.speech.truncation import WatchedFile, is_shorter_than_declared

type Samples = NDArray[np.float32]  # (channels, samples)
type Audio = str | os.PathLike[str] | IO[bytes] | NDArray[np.floating]

_CHUNK = 5 * SAMPLE_RATE
# Past these limits, resampling is very slow or impossible.
_LOWEST_RATE, _HIGHEST_RATE = 1000, 4_000_000
_MOST_CHANNELS = 64
_FULL_SCALE_16_BIT = np.float32(32768)
_LARGEST_SAMPLE = 100  # an array with larger ones probably holds integers that were not scaled
_LEAST_GAP = 0.2  # seconds between packets; less is jitter
_FREE_SILENCE = 600  # seconds of gaps that are filled with silence, in all
_SILENCE_PER_SOUND = 20  # seconds more, for each second of real sound
# A playlist or a reference movie names other files and addresses. With no protocol allowed, none is opened.
_OWN_BYTES_ONLY = {"protocol_whitelist": "none"}


class _Stretch(NamedTuple):
    """Neighbouring frames for which this is equal can go through one resampler."""

    silence_seconds: float  # made up so far; it grows at a gap
    rate: int
    channels: int
    layout: str
    sample_format: str


class _Clock:
    """Follows the frames' times, and adds up the silence that keeps the samples in step with them."""

    def __init__(self, start: float | None) -> None:
        """`start` is the container's, which is earlier than the sound's if a video begins without it."""
        self._start = self._next_due = start
        self._sound_seconds = 0.0
        self.silence_seconds = 0.0
        self.has_jumped = False

    @property
    def elapsed(self) -> float:
        return (self._next_due or 0) - (self._start or 0)

    def follow(self, frame: av.AudioFrame) -> None:
        if frame.time is not None:
            if self._next_due is None:
                self._start = self._next_due = frame.time
            gap = frame.time - self._next_due
            if gap > _LEAST_GAP:
                self._fill(gap)
                self._next_due = frame.time
        seconds = frame.samples / frame.rate if frame.rate else 0
        self._sound_seconds += seconds
        if self._next_due is not None:
            self._next_due += seconds

    def _fill(self, gap: float) -> None:
        if self.silence_seconds + gap <= _FREE_SILENCE + _SILENCE_PER_SOUND * self._sound_seconds:
            self.silence_seconds += gap
        else:
            self.has_jumped = True


def read_audio(audio: Audio) -> Generator[Samples]:
    if isinstance(audio, np.ndarray):
        yield from _read_array(audio)
    elif isinstance(audio, str | os.PathLike):
        try:
            with user_path(audio).open("rb") as file:
                yield from _read_file(file, os.fspath(audio))
        except OSError as error:
            raise InputError(f"cannot read {os.fspath(audio)}: {error.strerror}") from None
    elif hasattr(audio, "read") and isinstance(audio.read(0), bytes):
        yield from _read_file(audio, "the file")
    else:
        raise InputError("audio must be a path, a binary file object or an array of samples")


def _read_array(samples: NDArray[np.floating]) -> Iterator[Samples]:
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise InputError(f"samples must be a one-dimensional array of floats: mono, at {SAMPLE_RATE} Hz")
    for first in range(0, len(samples), _CHUNK):
        chunk = samples[first : first + _CHUNK]
        if not (np.abs(chunk) < _LARGEST_SAMPLE).all():
            raise InputError("samples must be finite, with full scale at 1")
        yield chunk.astype(np.float32)[None]


def _read_file(file: IO[bytes], name: str) -> Iterator[Samples]:
    source: Any = WatchedFile(file)
    try:
        with av.open(source, "r", container_options=_OWN_BYTES_ONLY) as container:
            stream = container.streams.best("audio")
            if stream is None:
                raise InputError(f"{name} has no audio track")
            clock = _Clock(None if container.start_time is None else container.start_time / av.time_base)
            yield from _resampled(_decoded(container, stream, name), clock, name)
            is_cut_short = is_shorter_than_declared(container, stream, clock.elapsed)
    except av.FFmpegError as error:
        hint = "it may be cut short" if file.seekable() else "an MP4 may need a file, not a pipe"
        raise InputError(f"{name} is not audio in a format that FFmpeg reads ({error.strerror}); {hint}") from None
    if is_cut_short or source.lacks_its_end():
        logger().warning(f"{name} is cut short: its sound breaks off after {clock.elapsed:.1f} s")
    if clock.has_jumped:
        logger().warning(f"the clock in {name} jumps far ahead; times are counted without that gap")


def _silence(samples: int) -> Iterator[Samples]:
    for first in range(0, samples, _CHUNK):
        yield np.zeros((1, min(_CHUNK, samples - first)), np.float32)


def _decoded(container: Any, stream: Any, name: str) -> Iterator[av.AudioFrame]:
    """Like a player, this goes on past a damaged packet, and stops where the container breaks off."""
    has_sound, fault = False, None
    try:
        for packet in container.demux(stream):
            try:
                for frame in packet.decode():
                    has_sound = True
                    yield frame
            except av.FFmpegError as error:
                fault = error
    except av.FFmpegError as error:
        fault = error
    if fault and not has_sound:
        raise fault
    if fault:
        logger().warning(f"{name} is damaged; what could not be decoded is left out")


def _resampled(frames: Iterator[av.AudioFrame], clock: _Clock, name: str) -> Iterator[Samples]:
    """Joined recordings and broadcasts change their rate or their channels midway. A gap becomes silence."""

    def stretch_of(frame: av.AudioFrame) -> _Stretch:
        clock.follow(frame)
        layout = frame.layout
        return _Stretch(clock.silence_seconds, frame.rate, layout.nb_channels, layout.name, frame.format.name)

    silent_samples = 0
    for stretch, its_frames in itertools.groupby(frames, stretch_of):
        silence_due = round(stretch.silence_seconds * SAMPLE_RATE)
        yield from _silence(silence_due - silent_samples)
        silent_samples = silence_due
        if not (_LOWEST_RATE <= stretch.rate <= _HIGHEST_RATE and stretch.channels <= _MOST_CHANNELS):
            raise InputError(
                f"{name} has {stretch.channels} channel(s) at {stretch.rate} Hz;"
                f" the limits are {_MOST_CHANNELS} channels, and {_LOWEST_RATE} to {_HIGHEST_RATE} Hz"
            )
        yield from _resampled_stretch(its_frames, stretch.channels)


def _resampled_stretch(frames: Iterator[av.AudioFrame], channels: int) -> Iterator[Samples]:
    resampler = av.AudioResampler("s16", None, SAMPLE_RATE, frame_size=_CHUNK)
    for frame in itertools.chain(frames, [None]):  # None flushes the resampler
        if frame:
            frame.pts = None  # gaps have been dealt with
        for part in resampler.resample(frame):
            interleaved = part.to_ndarray().reshape(part.samples, channels)
            yield np.ascontiguousarray(interleaved.T, np.float32) / _FULL_SCALE_16_BIT
