"""A whole Whisper, as `Transcriber` uses it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

from npu_forward.errors import InputError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.device.device import Lease
from npu_forward.runtime.models.whisper.config import describe
from npu_forward.runtime.models.whisper.decoder import WhisperDecoder
from npu_forward.runtime.models.whisper.encoder import WhisperEncoder
from npu_forward.runtime.models.whisper.features import Spectrogram
from npu_forward.runtime.models.whisper.listener import Listener
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.speech.audio import Samples
from npu_forward.runtime.speech.options import SAMPLE_RATE, ProgressCallback, TranscriptionOptions
from npu_forward.runtime.speech.transcript import Transcript
from npu_forward.settings import read_settings

_MAX_PROMPT_CHARACTERS = 8192  # only its end is encoded, and this is more than a window can see of it


class WhisperModel:
    def __init__(self, pack: Pack, lease: Lease) -> None:
        self._config = config = describe(pack.manifest.config)
        self.vocabulary = Vocabulary(pack, config.vocab_size)
        self.encoder = WhisperEncoder(pack, config, lease)
        self.decoder = WhisperDecoder(pack, config, lease, self.encoder.cache, read_settings().batch_check == "1")
        self._listener = Listener(lease, self.encoder, self.decoder, self.vocabulary)

    def transcribe(
        self,
        chunks: Iterator[Samples],
        asked: TranscriptionOptions,
        report: ProgressCallback,
        turn: AbstractContextManager[None],
    ) -> Transcript:
        """The audio is read first. Only what uses the model's own buffers is done within the `turn`."""
        vocabulary = self.vocabulary
        language = vocabulary.language_code(asked.language or "")
        if asked.task == "translate" and not vocabulary.languages:
            raise InputError("an English-only model cannot translate; use a multilingual one")
        prompt = (asked.prompt or "").strip()
        prompt_tokens = vocabulary.encode(f" {prompt}"[-_MAX_PROMPT_CHARACTERS:]) if prompt else []
        with Spectrogram(self._config.num_mel_bins) as spectrogram:
            spectrogram.fill(chunks)
            with turn:
                self.encoder.forget()  # so that no caller can tell, by the time taken, what another one sent
                language = language or self._listener.language_of(spectrogram)
                segments = list(self._listener.segments(spectrogram, language, prompt_tokens, asked, report))
        duration = spectrogram.samples / SAMPLE_RATE
        text = vocabulary.decode(token for segment in segments for token in segment.tokens).strip()
        return Transcript(text, language, duration, segments, asked.task, asked.words)
