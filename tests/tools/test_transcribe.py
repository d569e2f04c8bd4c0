import json

import pytest

from tests.support.commands import run_tool
from tests.support.tiny_speech import write_audio, write_speech_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_speech_checkpoint(tmp_path_factory.mktemp("whisper"))


def test_a_file_and_standard_input_give_one_result_in_each_format(model, tmp_path):
    audio = write_audio(tmp_path / "a.flac")
    options = ("-m", model, "--language", "de", "--task", "translate", "--words", "--format")
    result = json.loads(run_tool("transcribe", audio, *options, "json").stdout)
    assert (result["language"], result["task"], result["duration"]) == ("german", "translate", 2)
    assert " ".join(word["word"] for word in result["words"]) == result["text"]
    piped = run_tool("transcribe", "-", *options, "srt", stdin=audio.read_bytes())
    assert piped.stdout.splitlines()[:3:2] == ["1", result["segments"][0]["text"].strip()]


@pytest.mark.parametrize(("name", "message"), [("config.json", "is not audio"), ("absent.wav", "no such file")])
def test_a_bad_file_is_one_line(model, name, message):
    run_tool("kit", "import", model)
    done = run_tool("transcribe", "-m", model, model / name, "--backend", "cpu")
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert message in line
