"""From a recording in any format to samples at 16 kHz, a few seconds at a time. Its channels are kept apart."""

import itertools
import os
from collections.abc import Generator, Iterator
from typing import IO, Any

import av
import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.paths import user_path
from npu_forward.runtime.speech.options import SAMPLE_RATE

type Samples = NDArray[np.float32]  # (channels, samples)
type Audio = str | os.PathLike[str] | IO[bytes] | NDArray[np.floating]

_CHUNK = 5 * SAMPLE_RATE
_LOWEST_RATE, _HIGHEST_RATE, _MOST_CHANNELS = 1000, 4_000_000, 64  # past these, resampling is ruinous or impossible
_LEAST_GAP = 0.2  # seconds between packets; less is jitter
# Gaps are filled with silence up to this many seconds in all, and this many more for each second of real sound.
_FREE_SILENCE, _SILENCE_PER_SOUND = 600, 20
_MISSING_SECONDS = 0.5  # by which a whole file's sound may fall short of its declared length
_DECLARE_THEIR_LENGTH = {"flac", "matroska", "mov"}  # for other formats, FFmpeg may only be estimating it
_SIZE_ORDERS: dict[bytes, Any] = {b"RIFF": "little", b"FORM": "big"}  # WAV and AIFF, whose size follows this mark
_UNKNOWN_SIZE = 0x7F000000  # or more: what programs that write to a pipe put in its place
# A playlist or a reference movie names other files and addresses. With no protocol allowed, none is opened.
_OWN_BYTES_ONLY = {"protocol_whitelist": "none"}


class _Source:
    """A file without its name, so that FFmpeg goes by the content and takes no name for a pattern or an address."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._head, self._bytes_read = file, b"", 0
        self.seekable, self.seek, self.tell = file.seekable, file.seek, file.tell

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._head += data[: 8 - len(self._head)]
        self._bytes_read += len(data)
        return data

    def is_shorter_than_its_header_says(self) -> bool:
        """Ask once it has been read. FFmpeg takes whatever is left of a WAV file for the whole."""
        if self._head[:4] not in _SIZE_ORDERS:
            return False
        declared = int.from_bytes(self._head[4:], _SIZE_ORDERS[self._head[:4]])
        size = self.seek(0, os.SEEK_END) if self.seekable() else self._bytes_read
        return size < declared < _UNKNOWN_SIZE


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
            if (gap := frame.time - self._next_due) > _LEAST_GAP:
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
        if not (np.abs(chunk) < 100).all():
            raise InputError("samples must be finite, with full scale at 1")
        yield chunk.astype(np.float32)[None]


def _read_file(file: IO[bytes], name: str) -> Iterator[Samples]:
    source: Any = _Source(file)
    try:
        with av.open(source, "r", container_options=_OWN_BYTES_ONLY) as container:
            stream = container.streams.best("audio")
            if stream is None:
                raise InputError(f"{name} has no audio track")
            clock = _Clock(None if container.start_time is None else container.start_time / av.time_base)
            yield from _resampled(_decoded(container, stream, name), clock, name)
            is_cut_short = clock.elapsed + _MISSING_SECONDS < _declared_seconds(container, stream)
    except av.FFmpegError as error:
        hint = "" if file.seekable() else "; an MP4 may need a file, not a pipe"
        raise InputError(f"{name} is not audio in a format that FFmpeg reads ({error.strerror}){hint}") from None
    if is_cut_short or source.is_shorter_than_its_header_says():
        logger().warning(f"{name} is cut short: it ends after {clock.elapsed:.1f} s, before its header says it should")
    if clock.has_jumped:
        logger().warning(f"the clock in {name} jumps far ahead; times are counted without that gap")


def _declared_seconds(container: Any, stream: Any) -> float:
    """The length of the sound by the file's own header, or 0 if it does not say."""
    if container.format.name.partition(",")[0] not in _DECLARE_THEIR_LENGTH:
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if len(container.streams) == 1 and container.duration:
        return float((container.duration - (container.start_time or 0)) / av.time_base)
    return 0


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

    def stretch_of(frame: av.AudioFrame) -> tuple[float, int, int, str, str]:
        """Equal for neighbouring frames that one resampler can take."""
        clock.follow(frame)
        return clock.silence_seconds, frame.rate, frame.layout.nb_channels, frame.layout.name, frame.format.name

    silent_samples = 0
    for (silence_seconds, rate, channels, _, _), stretch in itertools.groupby(frames, stretch_of):
        due = round(silence_seconds * SAMPLE_RATE)
        yield from _silence(due - silent_samples)
        silent_samples = due
        if not (_LOWEST_RATE <= rate <= _HIGHEST_RATE and channels <= _MOST_CHANNELS):
            raise InputError(
                f"{name} has {channels} channel(s) at {rate} Hz;"
                f" the limits are {_MOST_CHANNELS} channels, and {_LOWEST_RATE} to {_HIGHEST_RATE} Hz"
            )
        resampler = av.AudioResampler("s16", None, SAMPLE_RATE, frame_size=_CHUNK)
        for frame in itertools.chain(stretch, [None]):
            if frame:
                frame.pts = None
            for part in resampler.resample(frame):
                interleaved = part.to_ndarray().reshape(part.samples, channels)
                yield np.ascontiguousarray(interleaved.T, np.float32) / np.float32(32768)
