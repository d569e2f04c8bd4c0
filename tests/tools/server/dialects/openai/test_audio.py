import openai
import pytest

from npu_forward import Transcriber
from tests.support.server import serving
from tests.support.tiny_speech import write_audio, write_speech_checkpoint


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_speech_checkpoint(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def listener(whisper):
    with serving(whisper, "--backend", "cpu") as running:
        yield running


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    return write_audio(tmp_path_factory.mktemp("audio") / "clip.wav")


def transcribe(server, file, **options):
    return server.client.audio.transcriptions.create(model="whisper-1", file=file, **options)


def test_every_format_equals_the_python_apis(listener, whisper, audio):
    with Transcriber.load(whisper, backend="cpu") as transcriber:
        plain, timed = (transcriber.transcribe(audio, language="en", words=words) for words in (False, True))
    assert plain.text and transcribe(listener, audio, language="en").text == plain.text
    for layout in ("text", "srt", "vtt"):
        assert transcribe(listener, audio, language="en", response_format=layout) == plain.formatted(layout)

    def verbose(*granularities):
        options = {"response_format": "verbose_json", "timestamp_granularities": list(granularities)}
        return transcribe(listener, audio, language="en", **options).to_dict()

    assert verbose("word", "segment") == timed.as_json() and timed.as_json()["words"]
    assert verbose() == verbose("segment") == plain.as_json()
    assert verbose("word").keys() == timed.as_json().keys() - {"segments"}


def test_a_language_may_be_left_to_the_model_or_spelt_as_a_browser_does(listener, audio):
    def heard(**options):
        return transcribe(listener, audio, response_format="verbose_json", **options)

    assert heard(language="auto") == heard()
    assert heard(language="de-DE") == heard(language="de") != heard(language="en")


def test_translation_has_its_endpoint(listener, audio):
    reply = listener.client.audio.translations.create(model="any", file=audio, response_format="verbose_json")
    assert reply.task == "translate"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"language": "klingon"}, "klingon"),
        ({"stream": True}, "stream"),
    ],
)
def test_a_bad_field_is_named(listener, audio, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        transcribe(listener, audio, **options)


def test_a_bad_upload_is_refused(listener):
    with pytest.raises(openai.BadRequestError, match="audio"):
        transcribe(listener, ("notes.wav", b"These are notes."))
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=b"}
    assert listener.fetch(path, {})[0] == listener.fetch(path, b"no parts", form)[0] == 400
    status, body = listener.fetch(path, b"", form | {"Content-Length": str(65 << 20)})
    assert status == 413 and "64 MB" in body["error"]["message"]


def test_each_kind_of_model_refuses_the_others_requests(listener, server, audio):
    for ask in (listener.chat, listener.complete):
        with pytest.raises(openai.BadRequestError, match="is a speech model"):
            ask()
    with pytest.raises(openai.BadRequestError, match="cannot transcribe"):
        transcribe(server, audio)
