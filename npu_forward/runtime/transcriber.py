"""The Python API for speech: a recording of any length in, its transcript out."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Self

from npu_forward.errors import ForwardError, InputError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.device.device import lease_device
from npu_forward.runtime.importing.importer import Model, open_pack
from npu_forward.runtime.models.kinds import kind_for
from npu_forward.runtime.options import DeviceOptions
from npu_forward.runtime.speech.audio import Audio, Samples, read_audio
from npu_forward.runtime.speech.options import SAMPLE_RATE, ProgressCallback, TranscriptionOptions
from npu_forward.runtime.speech.transcript import Transcript
from npu_forward.runtime.tasks import Task


class Transcriber:
    """A loaded speech model. Any thread may call it; calls take turns."""

    def __init__(self, pack: Pack, options: DeviceOptions | None = None) -> None:
        kind = kind_for(pack, Task.TRANSCRIBE)
        self.pack, self.lease = pack, lease_device(pack, options or DeviceOptions())
        self.model = kind.open(pack, self.lease)
        self._turn = threading.Lock()
        self._is_closed = False

    @classmethod
    def load(cls, model: Model, **options: Any) -> Self:
        """`options` are the fields of `DeviceOptions`."""
        device = DeviceOptions.of(**options)
        return cls(open_pack(model, device.weights), device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._turn:
            if not self._is_closed:
                self._is_closed = True
                self.lease.close()

    def transcribe(self, audio: Audio, *, progress: ProgressCallback | None = None, **options: Any) -> Transcript:
        """`audio` is a path, a binary file object, or mono samples at 16 kHz.

        `options` are the fields of `TranscriptionOptions`. `progress` may raise to cancel.
        """
        # In a process that was forked in mid-pass, `_turn` would hang. Taking the device's turn raises an error there.
        with self.lease.device.turns.take():
            pass
        asked = TranscriptionOptions.of(**options)
        report = progress or (lambda _done, _total: None)
        with closing(read_audio(audio)) as chunks:
            limited = _within_limit(chunks, asked.max_seconds, report)
            transcript: Transcript = self.model.transcribe(limited, asked, report, self._taking_turns())
        report(transcript.duration, transcript.duration)
        return transcript

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        with self._turn:
            if self._is_closed:
                raise ForwardError("the transcriber is closed")
            yield


def _within_limit(chunks: Iterator[Samples], max_seconds: float | None, report: ProgressCallback) -> Iterator[Samples]:
    samples = 0
    for chunk in chunks:
        report(0, 0)
        samples += chunk.shape[1]
        if max_seconds and samples > max_seconds * SAMPLE_RATE:
            raise InputError(f"the recording is longer than the limit of {max_seconds:g} seconds; split it")
        yield chunk
