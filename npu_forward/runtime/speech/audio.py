"""From a recording in any format to mono samples at 16 kHz, a few seconds at a time."""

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
from npu_forward.runtime.speech.config import SAMPLE_RATE

Samples = NDArray[np.float32]
Audio = str | os.PathLike[str] | IO[bytes] | NDArray[np.floating]

_CHUNK = 5 * SAMPLE_RATE
_LOWEST_RATE, _HIGHEST_RATE, _MOST_CHANNELS = 1000, 4_000_000, 64  # past these, resampling is ruinous or impossible
_LEAST_GAP, _MOST_GAP = 0.2, 600  # seconds between packets; less is jitter, and more is a clock that was reset
# A playlist or a reference movie names other files and addresses. With no protocol allowed, none is opened.
_OWN_BYTES_ONLY = {"protocol_whitelist": "none"}


class _Nameless:
    """A file without its name, so that FFmpeg goes by the content and takes no name for a pattern or an address."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seekable, self.seek, self.tell = file.read, file.seekable, file.seek, file.tell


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
        yield chunk.astype(np.float32)


def _read_file(file: IO[bytes], name: str) -> Iterator[Samples]:
    try:
        source: Any = _Nameless(file)
        with av.open(source, "r", container_options=_OWN_BYTES_ONLY) as container:
            stream = container.streams.best("audio")
            if stream is None:
                raise InputError(f"{name} has no audio track")
            yield from _lead_in(container, stream)
            yield from _resampled(_decoded(container, stream, name), name)
    except av.FFmpegError as error:
        hint = "" if file.seekable() else "; an MP4 may need a file, not a pipe"
        raise InputError(f"{name} is not audio in a format that FFmpeg reads ({error.strerror}){hint}") from None


def _lead_in(container: Any, stream: Any) -> Iterator[Samples]:
    """Silence for as long as a video runs before its sound starts, so that times fit the picture."""
    if stream.start_time is not None and container.start_time is not None:
        delay = round((stream.start_time * stream.time_base - container.start_time / av.time_base) * SAMPLE_RATE)
        yield from _silence(delay)


def _silence(samples: int) -> Iterator[Samples]:
    for first in range(0, samples, _CHUNK):
        yield np.zeros(min(_CHUNK, samples - first), np.float32)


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


def _resampled(frames: Iterator[av.AudioFrame], name: str) -> Iterator[Samples]:
    """Joined recordings and broadcasts change their rate or their channels midway. A gap becomes silence."""
    end: float | None = None
    missing = filled = 0

    def kind(frame: av.AudioFrame) -> tuple[int, int, int, str, str]:
        nonlocal end, missing
        if frame.time is not None:
            end = frame.time if end is None else end
            if (gap := frame.time - end) > _LEAST_GAP:
                missing += round(gap * SAMPLE_RATE) if gap < _MOST_GAP else 0
                end = frame.time
        if end is not None and frame.rate:
            end += frame.samples / frame.rate
        return missing, frame.rate, frame.layout.nb_channels, frame.layout.name, frame.format.name

    for (due, rate, channels, _, _), alike in itertools.groupby(frames, kind):
        yield from _silence(due - filled)
        filled = due
        if not (_LOWEST_RATE <= rate <= _HIGHEST_RATE and channels <= _MOST_CHANNELS):
            raise InputError(
                f"{name} has {channels} channel(s) at {rate} Hz;"
                f" the limits are {_MOST_CHANNELS} channels, and {_LOWEST_RATE} to {_HIGHEST_RATE} Hz"
            )
        # FFmpeg mixes down the layouts of loudspeakers. More channels are microphones, and are averaged.
        resampler = av.AudioResampler("s16", "mono" if channels <= 8 else None, SAMPLE_RATE, frame_size=_CHUNK)
        for frame in itertools.chain(alike, [None]):
            if frame:
                frame.pts = None
            for part in resampler.resample(frame):
                yield part.to_ndarray().reshape(part.samples, -1).mean(axis=1, dtype=np.float32) / 32768
