"""npu-transcribe: one recording in, its text or its subtitles out."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated

from cyclopts import Group, Parameter, validators

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.paths import user_path
from npu_forward.progress import track
from npu_forward.runtime.speech.options import TranscriptionOptions
from npu_forward.runtime.speech.transcript import TranscriptFormat
from npu_forward.tools.command import DeviceLoading, LogFormat, ModelName, given, new_app, run_app

app = new_app("npu-transcribe", "Turn speech into text or subtitles with a local Whisper model.")
_TICKS = 1000


@contextmanager
def _progress_bar() -> Iterator[Callable[[float, float], None]]:
    """Gives a progress callback. `track` shows how far an iterator has been read, so the callback reads it."""
    ticks = track(range(_TICKS), "transcribing")
    ticks_read = 0

    def show(done: float, total: float) -> None:
        nonlocal ticks_read
        share = done / total if total else 0
        due = 1 + int(share * _TICKS)  # the first tick puts the bar up
        for _ in islice(ticks, due - ticks_read):
            ticks_read += 1

    try:
        yield show
    finally:
        if ticks_read:
            list(ticks)  # reading to the end takes the bar down


@app.default
def transcribe(
    audio: str,
    /,
    *,
    model: ModelName,
    form: Annotated[TranscriptFormat, Parameter(name=["--format", "-f"])] = "text",
    max_chars: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    log_format: LogFormat = "text",
    transcription: Annotated[TranscriptionOptions | None, Parameter(name="*", group=Group("Transcribing"))] = None,
    loading: DeviceLoading = None,
) -> None:
    """
    Parameters
    ----------
    audio
        An audio or video file, or - for standard input.
    form
        json has the shape of OpenAI's verbose_json. With --words, json and vtt carry the time of every word.
    max_chars
        Cut srt and vtt cues, between words, to at most this many characters. Implies --words.
    """
    if max_chars and form not in ("srt", "vtt"):
        raise InputError("--max-chars is for subtitles; add --format srt or --format vtt")
    options = given(transcription)
    if max_chars:
        options["words"] = True
    if audio == "-" and sys.stdin.isatty():
        raise InputError("give a file, or pipe a recording to standard input")
    if audio != "-" and not user_path(audio).exists():  # before a model is downloaded for nothing
        raise InputError(f"cannot read {audio}: there is no such file")
    from npu_forward.runtime.transcriber import Transcriber

    with Transcriber.load(model, **given(loading)) as transcriber, _progress_bar() as show:
        started = time.perf_counter()
        source = sys.stdin.buffer if audio == "-" else audio
        transcript = transcriber.transcribe(source, progress=show, **options)
    sys.stdout.buffer.write(transcript.formatted(form, max_chars).encode())
    found = f"language: {transcript.language}" if transcript.segments else "no speech found"
    logger().info(f"{transcript.duration:.1f} s of audio in {time.perf_counter() - started:.2f} s; {found}")


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
