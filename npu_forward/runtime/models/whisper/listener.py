"""Takes a loaded Whisper model through a recording of any length, window by window."""

from collections.abc import Iterator
from functools import partial

from npu_forward.runtime.device.device import Lease
from npu_forward.runtime.models.whisper.aligner import align
from npu_forward.runtime.models.whisper.config import FRAME_RATE, WINDOW_FRAMES
from npu_forward.runtime.models.whisper.decoder import WhisperDecoder
from npu_forward.runtime.models.whisper.decoding import WindowDecoder, detect_language
from npu_forward.runtime.models.whisper.encoder import WhisperEncoder
from npu_forward.runtime.models.whisper.features import Spectrogram
from npu_forward.runtime.models.whisper.segments import cut_window, following_words, speech_end
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.models.whisper.words import add_words
from npu_forward.runtime.speech.languages import WITHOUT_SPACES
from npu_forward.runtime.speech.options import SAMPLE_RATE, ProgressCallback, TranscriptionOptions
from npu_forward.runtime.speech.transcript import Segment, Word

_UNTRUSTED_TEMPERATURE = 0.5  # text that was sampled above it does not prompt the next window


class Listener:
    def __init__(self, lease: Lease, encoder: WhisperEncoder, decoder: WhisperDecoder, vocabulary: Vocabulary) -> None:
        self._lease, self._encoder, self._decoder, self._vocabulary = lease, encoder, decoder, vocabulary

    def language_of(self, spectrogram: Spectrogram) -> str:
        """The language of the first window that has any sound."""
        if not self._vocabulary.languages:
            return "en"
        for cursor in range(0, spectrogram.frames, WINDOW_FRAMES):
            if not spectrogram.is_silent(cursor):
                self._encoder.encode(spectrogram.window(cursor, then_silence=True))
                return detect_language(self._decoder, self._vocabulary)
        return "en"

    def segments(
        self,
        spectrogram: Spectrogram,
        language: str,
        prompt: list[int],
        asked: TranscriptionOptions,
        report: ProgressCallback,
    ) -> Iterator[Segment]:
        vocabulary = self._vocabulary
        duration = spectrogram.samples / SAMPLE_RATE
        opening = vocabulary.opening(language, asked.task)
        windows = WindowDecoder(self._decoder, vocabulary, opening, asked)
        spaced = asked.task == "translate" or language not in WITHOUT_SPACES
        earlier = list(prompt)  # the tokens that prompt the next window
        following = 0  # the frame at which the next window starts
        last_speech = 0.0  # when the last word so far ended, in seconds

        while following < spectrogram.frames:
            cursor = spectrogram.after_pause(following, following + WINDOW_FRAMES)
            offset = cursor / FRAME_RATE
            report(offset, duration)
            content = min(WINDOW_FRAMES, spectrogram.frames - cursor)
            following = cursor + content
            if spectrogram.is_silent(cursor):
                continue
            self._encoder.encode(spectrogram.window(cursor))
            attempt = windows.decode(earlier, partial(report, offset, duration))
            if attempt.is_silence:
                continue

            cut = cut_window(attempt, cursor, content, vocabulary)
            following = cut.following
            for segment in cut.segments:
                _skip_opening_pause(segment, spectrogram)
            if asked.words:
                text = vocabulary.text_tokens(token for segment in cut.segments for token in segment.tokens)
                alignment = align(self._lease, self._decoder, vocabulary, opening, text, content)
                add_words(cut.segments, alignment, vocabulary, spaced=spaced, offset=offset, last_speech=last_speech)
                following = following_words(cut, cursor)
                last_speech = speech_end(cut.segments)
            assert following > cursor

            for segment in cut.segments:
                is_blank = segment.start == segment.end or not segment.text.strip()
                if is_blank:
                    continue
                earlier += segment.tokens
                if segment.start < duration:
                    _tidy_times(segment, duration)
                    yield segment
            have_retries_failed = attempt.needs_retry and not asked.no_fallback
            if asked.no_context or have_retries_failed or attempt.temperature > _UNTRUSTED_TEMPERATURE:
                earlier = []


def _skip_opening_pause(segment: Segment, spectrogram: Spectrogram) -> None:
    """The model tends to start a segment where the last one ended, however long nobody speaks."""
    first, end = round(segment.start * FRAME_RATE), round(segment.end * FRAME_RATE)
    segment.start = spectrogram.after_pause(first, end) / FRAME_RATE


def _tidy_times(segment: Segment, duration: float) -> None:
    """Round them to milliseconds, and leave none past the recording's end, where the model can put them."""
    spans: list[Segment | Word] = [segment, *segment.words]
    for span in spans:
        span.start = min(round(float(span.start), 3), duration)
        span.end = min(round(float(span.end), 3), duration)
