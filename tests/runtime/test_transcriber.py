import json
import shutil
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from npu_forward import BatchCheckError, ForwardError, InputError, Transcriber
from npu_forward.kernels.backends.cpu import EmulateBackend
from npu_forward.runtime.models.whisper.decoding import Attempt, WindowDecoder
from tests.support.tiny_speech import ZERO, chirp, speech_tokenizer, write_audio, write_speech_checkpoint


@pytest.fixture(scope="module")
def expected(transcriber):
    found = transcriber.transcribe(chirp(35), words=True, temperature=0.4)
    assert len(found.words) > 5
    assert len({segment.seek for segment in found.segments}) > 1
    return found


def test_times_are_ordered_and_inside_the_recording(expected):
    assert expected.duration == 35
    for segment in expected.segments:
        assert 0 <= segment.start <= segment.end <= 35
        assert all(0 <= word.start <= word.end <= 35 for word in segment.words)
    assert "".join(word.word for word in expected.words).strip() == expected.text


@pytest.mark.parametrize(("backend", "threads", "split"), [("cpu", 1, ""), ("emulate", 2, "0"), ("emulate", 3, "1")])
def test_every_route_gives_the_same_bits(speech_checkpoint, expected, monkeypatch, backend, threads, split):
    monkeypatch.setenv("NPU_PREFILL_SPLIT", split)
    with Transcriber.load(speech_checkpoint, backend=backend, threads=threads) as other:
        assert other.transcribe(chirp(35), words=True, temperature=0.4) == expected
        assert all(route.startswith(backend) for route in other.lease.describe()["launches"])


def test_the_batch_check_changes_nothing_and_catches_a_wrong_row(speech_checkpoint, transcriber, monkeypatch):
    monkeypatch.setenv("NPU_BATCH_CHECK", "1")
    with Transcriber.load(speech_checkpoint, backend="emulate") as checked:
        assert checked.transcribe(chirp(), words=True) == transcriber.transcribe(chirp(), words=True)
        start = EmulateBackend.start

        def spoil_second_rows(backend, family, weights, activations, sums):
            spoiled = activations.copy()
            spoiled[1:2] //= 2
            return start(backend, family, weights, spoiled, sums)

        monkeypatch.setattr(EmulateBackend, "start", spoil_second_rows)
        with pytest.raises(BatchCheckError, match="of 3 batched rows differ"):
            checked.transcribe(chirp())


def test_calls_from_several_threads_do_not_mix(transcriber):
    clips = [chirp(seconds) for seconds in (1, 2, 3)]
    alone = [transcriber.transcribe(clip) for clip in clips]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(transcriber.transcribe, clips)) == alone


def test_a_path_and_a_file_object_are_alike(transcriber, tmp_path):
    with write_audio(tmp_path / "a.wav").open("rb") as file:
        assert transcriber.transcribe(file) == transcriber.transcribe(tmp_path / "a.wav")


@pytest.mark.parametrize("samples", [np.zeros(0), chirp(0.005), np.zeros(16_000 * 70)], ids=["empty", "5 ms", "silent"])
def test_nothing_to_hear_gives_no_text(transcriber, samples):
    found = transcriber.transcribe(samples, words=True)
    assert (found.text, found.segments, found.words, found.duration) == ("", [], [], len(samples) / 16_000)


def test_leading_silence_changes_neither_language_nor_text(transcriber):
    clip = np.r_[np.zeros(800), chirp()]
    plain, late = transcriber.transcribe(clip), transcriber.transcribe(np.r_[np.zeros(480_000), clip])
    assert (late.language, late.text) == (plain.language, plain.text)
    assert late.segments[0].start == pytest.approx(plain.segments[0].start + 30)


@pytest.fixture
def prompts(monkeypatch, vocabulary):
    """What five windows are prompted with. The third is silence, and the fourth was sampled hot."""
    seen, scores = [], [(0, 0, 1, 0), (0.4, 0, 1, 0), (0, -2, 1, 0.9), (0.6, 0, 1, 0), (0, 0, 1, 0)]

    def decode(_self, earlier, _before_attempt):
        seen.append(vocabulary.decode(earlier))
        return Attempt([ZERO, *vocabulary.encode(str(len(seen))), ZERO + 50], *scores[len(seen) - 1])

    monkeypatch.setattr(WindowDecoder, "decode", decode)
    return seen


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"prompt": " p "}, [" p", " p1", " p12", " p12", ""]),
        ({"prompt": "<|en|><|0.00|>", "no_context": True}, [" <|en|><|0.00|>", "", "", "", ""]),
    ],
)
def test_a_window_is_prompted_with_the_trusted_text_before_it(transcriber, prompts, options, shown):
    found = transcriber.transcribe(chirp(150), language="en", **options)
    assert prompts == shown
    assert [(segment.start, segment.text) for segment in found.segments] == [(0, "1"), (30, "2"), (90, "4"), (120, "5")]


def test_a_window_is_encoded_once_and_only_words_cost_an_alignment(speech_checkpoint, monkeypatch, prompts):
    with Transcriber.load(speech_checkpoint, backend="cpu") as transcriber:
        programs, run = [], transcriber.lease.run
        monkeypatch.setattr(transcriber.lease, "run", lambda program: (programs.append(program), run(program)))
        transcriber.transcribe(chirp(31))
        encoder, detection = transcriber.model.encoder.program, transcriber.model.decoder.program
        assert programs == [encoder, detection, encoder]


def test_progress_rises_to_the_end_and_can_cancel(transcriber):
    reports = []
    whole = transcriber.transcribe(chirp(35), progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, 0), (35, 35))

    def cancel(done, _total):
        if done:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        transcriber.transcribe(chirp(35), progress=cancel)
    assert transcriber.transcribe(chirp(35)) == whole


def test_language_and_task_reach_the_model(transcriber):
    choices = [("en", "transcribe"), ("German", "transcribe"), ("de", "translate")]
    found = [transcriber.transcribe(chirp(), language=language, task=task) for language, task in choices]
    assert [transcript.language for transcript in found] == ["en", "de", "de"]
    assert len({transcript.segments[0].avg_logprob for transcript in found}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "fr"}, "'fr'; it knows de, en, zh"),
        ({"task": "summarise"}, "task"),
        ({"temperature": 1.5}, "temperature"),
        ({"beam_size": 5}, "beam_size"),
        ({"prompt": "\udcff"}, "prompt"),
        ({"max_seconds": 1.9}, "limit of 1.9 seconds"),
    ],
)
def test_bad_options_are_named(transcriber, options, message):
    with pytest.raises(InputError, match=message):
        transcriber.transcribe(chirp(), **options)


def test_an_english_only_model_starts_without_language_or_task(tmp_path):
    with Transcriber.load(write_speech_checkpoint(tmp_path, {"is_multilingual": False})) as english:
        assert english.model.vocabulary.opening("en", "transcribe") == [english.model.vocabulary.start]
        found = english.transcribe(chirp(), words=True)
        assert (found.language, bool(found.words)) == ("en", True)
        for options, message in [({"language": "de"}, "only en"), ({"task": "translate"}, "cannot translate")]:
            with pytest.raises(InputError, match=message):
                english.transcribe(chirp(), **options)
    with pytest.raises(ForwardError, match="closed"):
        english.transcribe(chirp())


@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_the_real_model_hears_what_was_said_and_when():
    from benchmarks.speech.accuracy import plain_words
    from benchmarks.speech.clips import speak

    said = ["Nobody in the family could decide what to do with the house.", "We are going to the market."]
    first, second = (speak(sentence, "en") for sentence in said)
    resumes = len(first) / 16_000 + 3
    with Transcriber.load("openai/whisper-base") as whisper:
        found = whisper.transcribe(np.r_[first, np.zeros(48_000), second], words=True)
        spanish = speak("Buenos días. Hoy hace mucho calor en la ciudad.", "es")
        translated = whisper.transcribe(spanish, task="translate")
        hiss = whisper.transcribe(np.random.RandomState(0).normal(0, 0.002, 160_000))
    assert (found.language, plain_words(found.text)) == ("en", plain_words(" ".join(said)))
    assert found.words[11].end == pytest.approx(resumes - 3.3, abs=0.3)
    assert resumes - 0.3 < found.words[12].end < resumes + 0.5
    assert translated.language == "es"
    assert translated.text.startswith("Good morning")
    assert hiss.text == ""


@pytest.mark.parametrize("noise", [0, 0.002])
def test_the_first_cue_starts_with_the_sound(transcriber, noise):
    samples = np.r_[np.zeros(8 * 16_000), chirp(3)]
    samples += np.random.RandomState(0).normal(0, noise, len(samples))
    assert 7.7 <= transcriber.transcribe(samples, language="en").segments[0].start <= 9


@pytest.mark.parametrize(
    ("spelling", "code"),
    [("auto", None), ("C.UTF-8", None), ("de-DE", "de"), ("en_US.UTF-8", "en"), ("zh-Hans-CN", "zh"), ("German", "de")],
)
def test_languages_are_understood_as_browsers_and_systems_spell_them(transcriber, spelling, code):
    assert transcriber.model.vocabulary.language_code(spelling) == code


def test_a_folder_with_only_a_vocabulary_and_merges_is_imported(transcriber, tmp_path):
    folder = write_speech_checkpoint(tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\r\n" + "".join(f"Ġ {c}\r\n" for c in string.ascii_lowercase))
    added = {token.content: index for index, token in speech_tokenizer().compile().added_tokens.items()}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    with Transcriber.load(folder, backend="cpu") as loaded:
        assert loaded.transcribe(chirp(), prompt="a b") == transcriber.transcribe(chirp(), prompt="a b")
