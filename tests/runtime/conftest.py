import pytest

from npu_forward import Transcriber
from tests.support.tiny_speech import write_speech_checkpoint


@pytest.fixture(scope="session")
def speech_checkpoint(tmp_path_factory):
    return write_speech_checkpoint(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def transcriber(speech_checkpoint):
    with Transcriber.load(speech_checkpoint, backend="cpu", threads=2) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def vocabulary(transcriber):
    return transcriber.model.vocabulary
