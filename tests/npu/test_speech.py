import pytest

from npu_forward import Transcriber
from tests.support.npu import with_kernels
from tests.support.tiny_speech import chirp, write_speech_checkpoint

pytestmark = pytest.mark.npu


def test_the_npu_gives_the_transcript_and_the_times_of_cpu_and_emulate(tmp_path):
    model, transcripts = with_kernels(write_speech_checkpoint(tmp_path)), {}
    for backend in ("cpu", "emulate", "xdna"):
        with Transcriber.load(model, backend=backend) as transcriber:
            transcripts[backend] = transcriber.transcribe(chirp(5), words=True, no_fallback=True)
            assert {route.partition("/")[0] for route in transcriber.lease.describe()["launches"]} == {backend}
    assert transcripts["cpu"].words
    assert transcripts["xdna"] == transcripts["emulate"] == transcripts["cpu"]


def test_the_encoders_launches_can_be_shared(tmp_path, monkeypatch):
    model = with_kernels(write_speech_checkpoint(tmp_path))
    with Transcriber.load(model, backend="cpu") as transcriber:
        expected = transcriber.transcribe(chirp(5), words=True, no_fallback=True)
    monkeypatch.setenv("NPU_SHARE", "0.5")
    with Transcriber.load(model) as transcriber:
        assert transcriber.transcribe(chirp(5), words=True, no_fallback=True) == expected
        assert transcriber.lease.describe()["launches"]["xdna/128-shared"]
