import tracemalloc

import numpy as np
import pytest

from npu_forward.runtime.models.whisper.features import Spectrogram
from npu_forward.runtime.speech.audio import read_audio
from tests.support.recording.inputs import FRAMES, RECORDED_SPEECH, recording
from tests.support.tiny_speech import chirp


def window(chunks, first=0, bins=80, **options):
    with Spectrogram(bins) as spectrogram:
        spectrogram.fill(map(np.atleast_2d, chunks))
        return spectrogram.window(first, **options)


@pytest.mark.parametrize("bins", [80, 128])
def test_features_match_those_of_transformers(bins):
    found = window([recording()], bins=bins, then_silence=True)[FRAMES]
    np.testing.assert_allclose(found, np.load(RECORDED_SPEECH)[f"features_{bins}"], atol=1e-4)


def test_how_the_samples_arrive_changes_no_bit():
    pieces = np.split(recording(), [1, 150, 399, 400, 401, 561, 20_000])
    assert np.array_equal(window(pieces), window([recording()]))


def test_silence_has_the_lowest_features():
    assert (window([np.zeros(480_000, np.float32)]) == -1.5).all()


@pytest.mark.parametrize(("samples", "frames"), [(0, 0), (159, 0), (160, 1), (479_840, 2999), (480_160, 3001)])
def test_a_short_window_is_filled_with_zeros(samples, frames):
    with Spectrogram(80) as spectrogram:
        spectrogram.fill(map(np.atleast_2d, [np.zeros(samples, np.float32)]))
        assert (spectrogram.samples, spectrogram.frames) == (samples, frames)
        first = frames // 3000 * 3000
        features = spectrogram.window(first)
    assert (features[: frames - first] == -1.5).all()
    assert not features[frames - first :].any()


def test_a_loud_passage_raises_the_floor_of_another_window():
    quiet, loud = chirp(31) / 100, chirp(1)
    alone, beside = window([quiet]), window([quiet, loud])
    assert beside.min() > alone.min() + 0.5
    assert np.array_equal(beside, np.maximum(alone, beside.min()))


@pytest.mark.parametrize(
    ("samples", "is_silent"),
    [
        (np.zeros(16_000), True),
        (np.random.RandomState(0).randint(-1, 2, 480_000) / 32768, True),
        (chirp() / 500, False),
    ],
    ids=["zeros", "dither", "a faint tone"],
)
def test_only_nothing_and_dither_count_as_silent(samples, is_silent):
    with Spectrogram(80) as spectrogram:
        spectrogram.fill(read_audio(samples))
        assert spectrogram.is_silent(0) == is_silent


def noise(seconds, level=0.003):
    return np.random.default_rng(0).normal(0, level, round(seconds * 16_000))


def syllables(seconds):
    """Loud and soft by turns, as speech is."""
    is_loud = np.arange(round(seconds * 16_000)) % 8000 < 4000
    return chirp(seconds) * np.where(is_loud, 1, 0.02)


@pytest.mark.parametrize(
    ("before", "start"),
    [
        ([np.zeros(128_000)], 7.75),
        ([noise(8)], 7.75),
        ([np.zeros(3200), noise(7.8)], 7.75),
        ([np.zeros(32_000), noise(6)], 7.75),
        ([noise(2), noise(0.02, level=0.3), noise(5.98)], 7.75),
        ([noise(0.5)], 0),
        ([syllables(8) / 10], 0),
        ([np.zeros(3200), syllables(7.8) / 10], 0),
        ([np.zeros(32_000), syllables(6) / 10], 1.75),
    ],
    ids=[
        "silence",
        "noise",
        "a moment of silence, then noise",
        "silence, then noise",
        "noise with a click",
        "a short pause",
        "a quieter voice",
        "a moment of silence, then a quieter voice",
        "silence, then a quieter voice",
    ],
)
def test_a_long_pause_before_a_voice_is_skipped_and_nothing_else(before, start):
    with Spectrogram(80) as spectrogram:
        spectrogram.fill(read_audio(np.concatenate([*before, syllables(2)])))
        assert spectrogram.after_pause(0, 3000) / 100 == pytest.approx(start, abs=0.1)


@pytest.mark.slow
def test_an_hour_takes_bounded_memory_and_keeps_its_last_window():
    piece = chirp(5)
    tracemalloc.start()
    last = window((piece for _ in range(720)), first=357_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 << 20  # its features alone are 115 MB
    assert np.array_equal(last, window([piece] * 12, first=3000))
