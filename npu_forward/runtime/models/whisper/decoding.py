"""The tokens of one encoded window: attempts at rising temperatures, until one is good enough."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.runtime.models.whisper.decoder import WhisperDecoder
from npu_forward.runtime.models.whisper.rules import apply_rules
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.options import GenerationOptions
from npu_forward.runtime.sampling import draw, log_total, uniform
from npu_forward.runtime.speech.options import TranscriptionOptions

_TEMPERATURE_STEP = 0.2
_REPETITIVE = 2.4  # text that compresses more times than this
_UNLIKELY = -1.0  # text whose mean log-probability is below this
_SPEECHLESS = 0.6  # a window whose no-speech token is likelier than this


class Attempt(NamedTuple):
    tokens: list[int]  # without the end token
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def needs_retry(self) -> bool:
        if self.avg_logprob < _UNLIKELY:
            return self.no_speech_prob <= _SPEECHLESS
        return self.compression_ratio > _REPETITIVE

    @property
    def is_silence(self) -> bool:
        return self.no_speech_prob > _SPEECHLESS and self.avg_logprob <= _UNLIKELY


def temperatures(options: TranscriptionOptions) -> list[float]:
    """Those of a window's attempts, in order, up to 1."""
    steps_to_one = int((1 - options.temperature) / _TEMPERATURE_STEP + 1e-6)  # the 1e-6 absorbs rounding errors
    retries = 0 if options.no_fallback else steps_to_one
    return [round(options.temperature + retry * _TEMPERATURE_STEP, 6) for retry in range(retries + 1)]


def _best_of(failed: Sequence[Attempt]) -> Attempt:
    """The likeliest one that does not repeat itself, or else the last. The hottest attempt is often nonsense."""
    varied = [attempt for attempt in failed if attempt.compression_ratio <= _REPETITIVE]
    return max(varied, key=lambda attempt: attempt.avg_logprob, default=failed[-1])


def detect_language(decoder: WhisperDecoder, vocabulary: Vocabulary) -> str:
    [logits] = decoder.run([vocabulary.start], 0)
    return max(vocabulary.languages, key=lambda code: float(logits[vocabulary.languages[code]]))


class WindowDecoder:
    """Decodes the windows of one recording."""

    def __init__(
        self, decoder: WhisperDecoder, vocabulary: Vocabulary, opening: Sequence[int], options: TranscriptionOptions
    ) -> None:
        self._decoder, self._vocabulary, self._opening, self._options = decoder, vocabulary, opening, options
        self._limit = decoder.capacity // 2  # tokens of earlier text in a prompt, and tokens of an attempt
        self._attempts = 0  # so far; each has its own stream of draws

    def decode(self, earlier: Sequence[int], before_attempt: Callable[[], None]) -> Attempt:
        """The first attempt that is good enough, or else the best. `earlier` is the text before this window."""
        vocabulary = self._vocabulary
        prompt = [vocabulary.previous, *earlier[-(self._limit - 1) :]] if earlier else []
        prompt += self._opening
        logits = self._decoder.run(prompt, 0, wanted=len(self._opening))
        # The opening's first row, that of the start token, says whether there is speech at all.
        no_speech_prob = math.exp(float(logits[0, vocabulary.no_speech]) - log_total(logits[0]))
        first_logits = logits[-1].copy()
        failed = []
        for temperature in temperatures(self._options):
            before_attempt()
            tokens, logprob = self._sample(first_logits.copy(), len(prompt), temperature)
            text = vocabulary.decode(tokens).strip().encode()
            ratio = len(text) / len(zlib.compress(text))
            mean_logprob = logprob / (len(tokens) + 1)  # the end token counts
            attempt = Attempt(tokens, temperature, mean_logprob, ratio, no_speech_prob)
            if not attempt.needs_retry:
                return attempt
            failed.append(attempt)
        return _best_of(failed)

    def _sample(self, logits: NDArray[np.float32], position: int, temperature: float) -> tuple[list[int], float]:
        """Tokens from `position` on, and the sum of their log-probabilities."""
        tokens: list[int] = []
        logprob = 0.0
        sampling = GenerationOptions(temperature=temperature)
        self._attempts += 1
        while True:
            apply_rules(logits, tokens, self._vocabulary)
            total = log_total(logits)
            if temperature:
                token = draw(logits, sampling, uniform(self._options.seed, self._attempts, position))
            else:
                token = int(logits.argmax())
            logprob += float(logits[token]) - total
            if token == self._vocabulary.end:
                return tokens, logprob
            tokens.append(token)
            if len(tokens) == self._limit or position == self._decoder.capacity:
                return tokens, logprob
            [logits] = self._decoder.run([token], position)
            position += 1
