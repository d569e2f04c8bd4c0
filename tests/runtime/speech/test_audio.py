import io
import os
import threading
import wave

import av
import numpy as np
import pytest

from npu_forward import InputError
from npu_forward.runtime.models.whisper.features import Spectrogram
from npu_forward.runtime.speech.audio import read_audio
from tests.support.tiny_speech import chirp, write_audio


def samples_of(audio):
    return np.concatenate([np.empty(0, np.float32), *(chunk[0] for chunk in read_audio(audio))])


def likeness(found, expected):
    """The correlation at the best shift: a lossy codec may add a lead-in."""
    shifts = np.fft.irfft(np.fft.rfft(found, 1 << 17) * np.fft.rfft(expected, 1 << 17).conj())
    return shifts.max() / np.linalg.norm(found) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "rate", "layout", "codec"),
    [
        ("a.wav", 8000, "mono", None),
        ("a.wav", 96_000, "5.1", "pcm_f32le"),
        ("a.flac", 44_100, "stereo", None),
        ("a.mp3", 22_050, "stereo", None),
        ("a.m4a", 44_100, "stereo", None),
        ("a.ogg", 48_000, "mono", "libopus"),
        ("a.webm", 48_000, "stereo", "libopus"),
    ],
)
def test_every_format_rate_and_layout_gives_the_same_sound(tmp_path, name, rate, layout, codec):
    found = samples_of(write_audio(tmp_path / name, rate=rate, layout=layout, codec=codec))
    assert abs(len(found) - 32_000) < 1000
    assert likeness(found, chirp()) > 0.97


def write_video(path, sound_delay=None):
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", 5, width=32, height=32)
        if sound_delay is not None:
            sound = container.add_stream("pcm_s16le", 16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(chirp()[None], "fltp", "mono")
            frame.rate, frame.pts = 16_000, 16_000 * sound_delay
            container.mux(sound.encode(frame) + sound.encode(None))
        for _ in range(15):
            container.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(picture.encode(None))
    return path


@pytest.mark.parametrize("delay", [0, 1])
def test_a_video_gives_its_sound_on_the_pictures_clock(tmp_path, delay):
    found = samples_of(write_video(tmp_path / "a.mkv", delay))
    np.testing.assert_allclose(found, np.r_[np.zeros(16_000 * delay), chirp()], atol=1e-4)


def test_a_video_without_sound_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no audio track"):
        samples_of(write_video(tmp_path / "a.mp4"))


def test_a_rate_may_change_midway(tmp_path):
    parts = [write_audio(tmp_path / f"{rate}.mp2", rate=rate).read_bytes() for rate in (44_100, 32_000)]
    assert abs(len(samples_of(io.BytesIO(b"".join(parts)))) - 64_000) < 2000


def test_a_pipe_and_a_misleading_name_are_read_by_their_content(tmp_path):
    path = write_audio(tmp_path / "a.flac")
    expected, content = samples_of(path), path.read_bytes()
    assert np.array_equal(samples_of(path.rename(tmp_path / "concat:%d.png")), expected)
    reading, writing = os.pipe()
    writer = threading.Thread(target=lambda: (os.write(writing, content), os.close(writing)))
    writer.start()
    with open(reading, "rb") as pipe:  # noqa: PTH123
        assert np.array_equal(samples_of(pipe), expected)
    writer.join()


def test_a_damaged_recording_gives_what_is_left(tmp_path):
    content = bytearray(write_audio(tmp_path / "a.flac", 10).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 500] = bytes(range(250)) * 2
    assert 140_000 < len(samples_of(io.BytesIO(content[:-700]))) < 160_000


def test_a_gap_in_the_track_becomes_silence(tmp_path):
    with av.open(tmp_path / "gap.mkv", "w") as container:
        stream = container.add_stream("pcm_f32le", 16_000, layout="mono")
        for start in (0, 160_000):
            frame = av.AudioFrame.from_ndarray(chirp().astype(np.float32)[None], "flt", "mono")
            frame.rate, frame.pts = 16_000, start
            container.mux(stream.encode(frame))
    np.testing.assert_allclose(samples_of(tmp_path / "gap.mkv"), np.r_[chirp(), np.zeros(128_000), chirp()], atol=1e-4)


def write_bursts(path, starts):
    with av.open(path, "w") as container:
        stream = container.add_stream("pcm_s16le", 16_000, layout="mono")
        for start in starts:
            frame = av.AudioFrame.from_ndarray(chirp(0.1)[None], "flt", "mono")
            frame.rate, frame.pts = 16_000, 16_000 * start
            container.mux(stream.encode(frame))
    return path


def test_silence_is_made_up_only_in_proportion_to_the_sound(tmp_path, capsys):
    assert len(samples_of(write_video(tmp_path / "late.mkv", 1_000_000))) == len(chirp())
    assert "jumps far ahead" in capsys.readouterr().err
    assert len(samples_of(write_bursts(tmp_path / "gaps.mkv", range(0, 50_000, 500)))) < 16_000 * 600


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@pytest.mark.parametrize("opened", [io.BytesIO, Pipe])
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wav", None),
        ("a.aiff", None),
        ("a.au", None),
        ("a.flac", None),
        ("a.mka", "pcm_s16le"),
        ("a.mp3", None),
        ("a.ogg", "libopus"),
    ],
)
def test_only_a_file_that_is_cut_short_is_said_to_be(tmp_path, capsys, name, codec, opened):
    content = write_audio(tmp_path / name, 6, codec=codec).read_bytes()
    assert 96_000 <= len(samples_of(opened(content))) < 97_000
    assert capsys.readouterr().err == ""
    assert 20_000 < len(samples_of(opened(content[: len(content) // 2]))) < 70_000
    assert "cut short" in capsys.readouterr().err


def test_mp3_files_that_were_joined_are_not_cut_short(tmp_path, capsys):
    content = write_audio(tmp_path / "a.mp3").read_bytes()
    assert len(samples_of(io.BytesIO(content * 3))) > 90_000
    assert "cut short" not in capsys.readouterr().err


def test_a_wav_that_was_written_to_a_pipe_is_not_cut_short(capsys):
    content = plain_wave(chirp()).getvalue()
    unknown = b"\xff" * 4
    assert len(samples_of(io.BytesIO(content[:4] + unknown + content[8:40] + unknown + content[44:]))) == 32_000
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("gains", [(0, 0, 0, 1, 0, 0), (1, -1), (0, 1), (1, 1), (0,) * 15 + (1,)])
def test_no_arrangement_of_channels_loses_or_cancels_a_voice(gains):
    def features(gains):
        voice = np.rint(chirp() * 32768) / 32768
        with Spectrogram(80) as spectrogram:
            spectrogram.fill(read_audio(plain_wave(voice, len(gains), gains=gains)))
            return spectrogram.window(0)

    assert np.array_equal(features(gains), features([1]))


def plain_wave(samples, channels=1, rate=16_000, gains=None):
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.outer(samples * 32768, gains or [1] * channels).astype("<i2").tobytes())
    return io.BytesIO(content.getvalue())


def test_a_recording_without_samples_is_empty():
    assert len(samples_of(plain_wave(np.zeros(0)))) == 0


@pytest.mark.parametrize("channels", [3, 9, 64])
def test_channels_without_a_layout_are_read(channels):
    found = samples_of(plain_wave(chirp(rate=8000), channels, 8000))
    np.testing.assert_allclose(found[100:-100], chirp()[100:-100], atol=0.01)


@pytest.mark.parametrize(("channels", "rate"), [(65, 16_000), (1, 1), (1, 2**30)])
def test_absurd_rates_and_channel_counts_are_refused(channels, rate):
    with pytest.raises(InputError, match=f"{channels} channel.s. at {rate} Hz"):
        samples_of(plain_wave(chirp(0.1), channels, rate))


@pytest.mark.parametrize("content", [b"", b"Dear reader,\n" * 100, b"RIFF\0\0\0\0WAVEfmt ", b"%PDF-1.4" + bytes(999)])
def test_a_file_that_is_not_audio_is_named(tmp_path, content):
    (tmp_path / "a.mp3").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.mp3 is not audio"):
        samples_of(tmp_path / "a.mp3")


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile a.mp3\n", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.mp3\n#EXT-X-ENDLIST\n"],
)
def test_a_playlist_cannot_reach_another_file(tmp_path, monkeypatch, playlist):
    write_audio(tmp_path / "a.mp3")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="not audio"):
        samples_of(io.BytesIO(playlist.encode()))


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        ("no such file.wav", "cannot read no such file.wav"),
        (".", "directory"),
        (np.zeros((2, 100)), "one-dimensional"),
        (np.zeros(100, np.int16), "floats"),
        (np.full(100, np.nan), "finite"),
        (np.full(100, 20_000.0), "full scale"),
        (io.StringIO("text"), "binary file"),
        (None, "a path"),
    ],
)
def test_what_cannot_be_audio_is_refused(audio, message):
    with pytest.raises(InputError, match=message):
        samples_of(audio)
