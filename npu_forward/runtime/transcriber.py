"""The Python API for speech: a recording of any length in, its transcript out."""

import threading
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Self

from npu_forward.errors import ForwardError, InputError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.device.device import lease_device
from npu_forward.runtime.importing.importer import Model, open_pack
from npu_forward.runtime.models.kinds import require_task
from npu_forward.runtime.models.whisper.config import describe
from npu_forward.runtime.models.whisper.decoder import WhisperDecoder
from npu_forward.runtime.models.whisper.encoder import WhisperEncoder
from npu_forward.runtime.models.whisper.features import Spectrogram
from npu_forward.runtime.models.whisper.listener import Listener, ProgressCallback
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.options import DeviceOptions
from npu_forward.runtime.speech.audio import Audio, Samples, read_audio
from npu_forward.runtime.speech.options import SAMPLE_RATE, TranscriptionOptions
from npu_forward.runtime.speech.transcript import Transcript
from npu_forward.runtime.tasks import Task
from npu_forward.settings import read_settings

_MAX_PROMPT_CHARACTERS = 8192  # only its end is encoded, and this is more than a window can see of it


class Transcriber:
    """A loaded Whisper model. Any thread may call it; calls take turns."""

    def __init__(self, pack: Pack, options: DeviceOptions | None = None) -> None:
        require_task(pack, Task.TRANSCRIBE)
        self.pack, self._whisper = pack, describe(pack.manifest.config)
        self.vocabulary = Vocabulary(pack, self._whisper.vocab_size)
        settings = read_settings()
        self.lease = lease_device(pack, options or DeviceOptions())
        self.encoder = WhisperEncoder(pack, self._whisper, self.lease)
        self.decoder = WhisperDecoder(pack, self._whisper, self.lease, self.encoder.cache, settings.batch_check == "1")
        self._listener = Listener(self.lease, self.encoder, self.decoder, self.vocabulary)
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
        vocabulary = self.vocabulary
        language = vocabulary.language_code(asked.language or "")
        if asked.task == "translate" and not vocabulary.languages:
            raise InputError("an English-only model cannot translate; use a multilingual one")
        prompt = (asked.prompt or "").strip()
        prompt_tokens = vocabulary.encode(f" {prompt}"[-_MAX_PROMPT_CHARACTERS:]) if prompt else []
        with Spectrogram(self._whisper.num_mel_bins) as spectrogram, closing(read_audio(audio)) as chunks:
            spectrogram.fill(_within_limit(chunks, asked.max_seconds, report))
            with self._turn:
                if self._is_closed:
                    raise ForwardError("the transcriber is closed")
                self.encoder.forget()  # so that no caller can tell, by the time taken, what another one sent
                language = language or self._listener.language_of(spectrogram)
                segments = list(self._listener.segments(spectrogram, language, prompt_tokens, asked, report))
        duration = spectrogram.samples / SAMPLE_RATE
        report(duration, duration)
        text = vocabulary.decode(token for segment in segments for token in segment.tokens).strip()
        return Transcript(text, language, duration, segments, asked.task, asked.words)


def _within_limit(chunks: Iterator[Samples], max_seconds: float | None, report: ProgressCallback) -> Iterator[Samples]:
    samples = 0
    for chunk in chunks:
        report(0, 0)
        samples += chunk.shape[1]
        if max_seconds and samples > max_seconds * SAMPLE_RATE:
            raise InputError(f"the recording is longer than the limit of {max_seconds:g} seconds; split it")
        yield chunk
