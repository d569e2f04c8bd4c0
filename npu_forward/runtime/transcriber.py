"""The Python API for speech: a recording of any length, window by window."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Self

from npu_forward.errors import ForwardError, InputError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.device.device import lease_device
from npu_forward.runtime.importing.importer import Model, open_pack
from npu_forward.runtime.models.kinds import require_task
from npu_forward.runtime.models.whisper.aligner import align
from npu_forward.runtime.models.whisper.config import FRAME_RATE, WINDOW_FRAMES, describe
from npu_forward.runtime.models.whisper.decoder import WhisperDecoder
from npu_forward.runtime.models.whisper.decoding import WindowDecoder, detect_language
from npu_forward.runtime.models.whisper.encoder import WhisperEncoder
from npu_forward.runtime.models.whisper.features import Spectrogram
from npu_forward.runtime.models.whisper.segments import cut_window, following_words, speech_end
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.models.whisper.words import add_words
from npu_forward.runtime.options import DeviceOptions
from npu_forward.runtime.speech.audio import Audio, Samples, read_audio
from npu_forward.runtime.speech.languages import WITHOUT_SPACES
from npu_forward.runtime.speech.options import SAMPLE_RATE, TranscriptionOptions
from npu_forward.runtime.speech.transcript import Segment, Transcript, Word
from npu_forward.runtime.tasks import Task
from npu_forward.settings import read_settings

ProgressCallback = Callable[
    [float, float], None
]  # seconds done, and seconds in all; both 0 while the file is being read

_UNTRUSTED_TEMPERATURE = 0.5  # text that was sampled above it does not prompt the next window
_MAX_PROMPT_CHARACTERS = 8192  # of the prompt's end: more than the tokens that a window sees of it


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
        self._turn, self._is_closed = threading.Lock(), False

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
        with self.lease.device.turns.take():  # which is refused after an ill-timed fork, where `_turn` would hang
            pass
        asked, report = TranscriptionOptions.of(**options), progress or (lambda _done, _total: None)
        vocabulary = self.vocabulary
        language = vocabulary.language_code(asked.language or "")
        if asked.task == "translate" and not vocabulary.languages:
            raise InputError("an English-only model cannot translate; use a multilingual one")
        prompt = (asked.prompt or "").strip()
        earlier = vocabulary.encode(f" {prompt}"[-_MAX_PROMPT_CHARACTERS:]) if prompt else []
        with Spectrogram(self._whisper.num_mel_bins) as spectrogram, closing(read_audio(audio)) as chunks:
            spectrogram.fill(_within_limit(chunks, asked.max_seconds, report))
            with self._turn:
                if self._is_closed:
                    raise ForwardError("the transcriber is closed")
                self.encoder.forget()  # so that no caller can tell, by the time taken, what another one sent
                language = language or self._language_of(spectrogram)
                segments = list(self._segments(spectrogram, language, earlier, asked, report))
        duration = spectrogram.samples / SAMPLE_RATE
        report(duration, duration)
        text = vocabulary.decode(token for segment in segments for token in segment.tokens).strip()
        return Transcript(text, language, duration, segments, asked.task, asked.words)

    def _language_of(self, spectrogram: Spectrogram) -> str:
        """By the first window that has any sound."""
        for cursor in range(0, spectrogram.frames, WINDOW_FRAMES):
            if self.vocabulary.languages and not spectrogram.is_silent(cursor):
                self.encoder.encode(spectrogram.window(cursor, then_silence=True))
                return detect_language(self.decoder, self.vocabulary)
        return "en"

    def _segments(
        self,
        spectrogram: Spectrogram,
        language: str,
        earlier: list[int],
        asked: TranscriptionOptions,
        report: ProgressCallback,
    ) -> Iterator[Segment]:
        vocabulary, duration = self.vocabulary, spectrogram.samples / SAMPLE_RATE
        opening = vocabulary.opening(language, asked.task)
        windows = WindowDecoder(self.decoder, vocabulary, opening, asked)
        spaced = asked.task == "translate" or language not in WITHOUT_SPACES
        following, last_speech = 0, 0.0

        def report_cursor() -> None:
            report(cursor / FRAME_RATE, duration)

        while following < spectrogram.frames:
            cursor = spectrogram.after_pause(following, following + WINDOW_FRAMES)
            report_cursor()
            content = min(WINDOW_FRAMES, spectrogram.frames - cursor)
            following = cursor + content
            if spectrogram.is_silent(cursor):
                continue
            self.encoder.encode(spectrogram.window(cursor))
            attempt = windows.decode(earlier, report_cursor)
            if attempt.is_silence:
                continue
            cut = cut_window(attempt, cursor, content, vocabulary)
            following = cut.following
            for segment in cut.segments:
                _skip_opening_pause(segment, spectrogram)
            if asked.words:
                text = vocabulary.text_tokens(token for segment in cut.segments for token in segment.tokens)
                alignment = align(self.lease, self.decoder, vocabulary, opening, text, content)
                offset = cursor / FRAME_RATE
                add_words(cut.segments, alignment, vocabulary, spaced=spaced, offset=offset, last_speech=last_speech)
                following, last_speech = following_words(cut, cursor), speech_end(cut.segments)
            assert following > cursor
            for segment in cut.segments:
                if segment.start != segment.end and segment.text.strip():
                    earlier += segment.tokens
                    if segment.start < duration:
                        yield _within(segment, duration)
            if asked.no_context or attempt.temperature > _UNTRUSTED_TEMPERATURE:
                earlier = []


def _within_limit(chunks: Iterator[Samples], max_seconds: float | None, report: ProgressCallback) -> Iterator[Samples]:
    samples = 0
    for chunk in chunks:
        report(0, 0)
        samples += chunk.shape[1]
        if max_seconds and samples > max_seconds * SAMPLE_RATE:
            raise InputError(f"the recording is longer than the limit of {max_seconds:g} seconds; split it")
        yield chunk


def _skip_opening_pause(segment: Segment, spectrogram: Spectrogram) -> None:
    """The model tends to start a segment where the last one ended, however long nobody speaks."""
    first, end = (round(time * FRAME_RATE) for time in (segment.start, segment.end))
    segment.start = spectrogram.after_pause(first, end) / FRAME_RATE


def _within(segment: Segment, duration: float) -> Segment:
    """With times in whole milliseconds, and none past the recording's end, where the model can put them."""
    spans: list[Segment | Word] = [segment, *segment.words]
    for timed in spans:
        timed.start, timed.end = (min(round(float(time), 3), duration) for time in (timed.start, timed.end))
    return segment
