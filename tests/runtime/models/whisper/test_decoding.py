import math
import zlib

import numpy as np
import pytest

from npu_forward.runtime.models.whisper.decoding import Attempt, WindowDecoder, temperatures
from npu_forward.runtime.models.whisper.rules import apply_rules
from npu_forward.runtime.speech.options import TranscriptionOptions
from tests.support.tiny_speech import CONFIG, END, SYMBOLS, ZERO

SIZE = CONFIG["vocab_size"]
A, B, BANNED = (SYMBOLS.index(symbol) for symbol in "ab#")


def allowed(vocabulary, sampled, text_logit=20):
    logits = np.zeros(SIZE, np.float32)
    logits[[A, END]] = text_logit
    apply_rules(logits, sampled, vocabulary)
    return set(np.flatnonzero(np.isfinite(logits)).tolist())


@pytest.mark.parametrize(
    ("sampled", "text", "end", "steps"),
    [
        ([], False, False, range(51)),
        ([ZERO + 5], True, True, []),
        ([ZERO + 5, A], True, True, range(6, 1501)),
        ([ZERO + 5, A, ZERO + 9], False, True, range(9, 1501)),
        ([ZERO + 5, A, ZERO + 9, ZERO + 9], True, True, []),
        ([ZERO + 5, A, ZERO + 9, ZERO + 12, B], True, True, range(13, 1501)),
        ([ZERO, A, ZERO + 1500, ZERO + 1500, B], True, True, []),
    ],
)
def test_timestamps_open_and_close_segments_in_order(vocabulary, sampled, text, end, steps):
    tokens = allowed(vocabulary, sampled)
    assert (A in tokens, END in tokens) == (text, end)
    assert {token - ZERO for token in tokens if token >= ZERO} == set(steps)


def test_symbols_and_control_tokens_are_never_sampled(vocabulary):
    tokens = allowed(vocabulary, [ZERO, A])
    assert BANNED not in tokens
    assert {token for token in tokens if END < token < ZERO} == set(vocabulary.languages.values())


@pytest.mark.parametrize(("margin", "text"), [(0.01, True), (-0.01, False)])
def test_timestamps_that_together_beat_the_best_token_win(vocabulary, margin, text):
    tokens = allowed(vocabulary, [ZERO, A], math.log(1500) + margin)
    assert (A in tokens, END in tokens, ZERO + 1 in tokens) == (text, text, True)


@pytest.mark.parametrize(
    ("logprob", "ratio", "no_speech", "retries", "is_silence"),
    [
        (-1, 2.4, 0.6, False, False),
        (-1.01, 1, 0.6, True, False),
        (-0.5, 2.41, 0, True, False),
        (-0.5, 2.41, 0.9, True, False),
        (-1.01, 3, 0.61, False, True),
        (-1, 1, 0.61, False, True),
        (-1, 3, 0.61, True, True),
        (-0.99, 1, 0.99, False, False),
    ],
)
def test_thresholds(logprob, ratio, no_speech, retries, is_silence):
    attempt = Attempt([], 0, logprob, ratio, no_speech)
    assert (attempt.needs_retry, attempt.is_silence) == (retries, is_silence)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, 0.2, 0.4, 0.6, 0.8, 1]), ({"temperature": 0.5}, [0.5, 0.7, 0.9]), ({"no_fallback": True}, [0])],
)
def test_temperatures_rise_to_one(options, expected):
    assert temperatures(TranscriptionOptions(**options)) == expected


class ScriptedDecoder:
    """`script(step)` gives the possible tokens with their logits."""

    capacity = 448

    def __init__(self, script, at_start=None):
        self.script, self.at_start = script, at_start or {A: 0}

    def run(self, tokens, first, wanted=1):
        assert first + len(tokens) <= self.capacity
        if first == 0:
            self.prompt = list(tokens)
        logits = np.full((wanted, SIZE), -1e4, np.float32)
        for row, chosen in ((0, self.at_start), (-1, self.script(first + len(tokens) - len(self.prompt)))):
            logits[row] = -1e4
            logits[row, list(chosen)] = list(chosen.values())
        return logits


def decode(vocabulary, decoder, earlier=(), **options):
    opening = vocabulary.opening("de", "translate")
    return WindowDecoder(decoder, vocabulary, opening, TranscriptionOptions(**options)).decode(earlier, lambda: None)


def test_an_attempt_is_scored_after_the_rules(vocabulary):
    steps = [{ZERO: 0, A: 9}, {A: 1, B: 0, BANNED: 9}, {END: 2, B: 0}]
    attempt = decode(vocabulary, ScriptedDecoder(steps.__getitem__, {vocabulary.no_speech: 0, BANNED: math.log(3)}))
    logprob = -math.log(1 + math.exp(-1)) - math.log(1 + math.exp(-2))
    assert attempt.tokens == [ZERO, A]
    assert attempt[1:] == pytest.approx((0, logprob / 3, 1 / len(zlib.compress(b"a")), 0.25), abs=1e-6)


@pytest.mark.parametrize(("earlier", "prompt", "tokens"), [(0, 3, 224), (5, 9, 224), (223, 227, 222), (400, 227, 222)])
def test_a_window_ends_at_the_token_limit_or_the_last_position(vocabulary, earlier, prompt, tokens):
    decoder = ScriptedDecoder(lambda step: {A if step else ZERO: 0})
    attempt = decode(vocabulary, decoder, list(range(earlier)), no_fallback=True)
    assert (len(decoder.prompt), len(attempt.tokens)) == (prompt, tokens)
    opening = [END + 1, END + 3, END + 5]
    assert decoder.prompt == ([vocabulary.previous, *range(earlier)[-223:]] if earlier else []) + opening


def test_repetition_is_retried_with_seeded_draws(vocabulary):
    letters = {A + offset: -offset / 100 for offset in range(2)}
    decoder = ScriptedDecoder(lambda step: {ZERO: 0} if step == 0 else letters if step < 40 else {END: 0})
    first, again, other = (decode(vocabulary, decoder, seed=seed) for seed in (1, 1, 2))
    assert first.temperature == 0.2
    assert first == again != other


def test_the_likeliest_attempt_is_kept_when_all_are_unlikely(vocabulary):
    letters = {A + offset: -offset / 20 for offset in range(10)}
    decoder = ScriptedDecoder(lambda step: {ZERO: 0} if step == 0 else letters if step < 9 else {END: 0})
    attempt = decode(vocabulary, decoder)
    assert attempt.needs_retry
    assert (attempt.temperature, attempt.tokens) == (0, [ZERO] + [A] * 8)


def test_the_last_attempt_is_kept_when_all_repeat_themselves(vocabulary):
    attempt = decode(vocabulary, ScriptedDecoder(lambda step: {ZERO if step == 0 else A if step < 60 else END: 0}))
    assert (attempt.temperature, attempt.needs_retry) == (1, True)
