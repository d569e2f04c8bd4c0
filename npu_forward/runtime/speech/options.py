"""The options of one transcription."""

from collections.abc import Callable
from typing import Literal

from pydantic import Field

from npu_forward.runtime.options import Options

SAMPLE_RATE = 16_000  # of the samples that a model takes

# It gets the seconds done and the seconds in all. Both are 0 while the file is being read.
ProgressCallback = Callable[[float, float], None]


class TranscriptionOptions(Options):
    language: str | None = None
    """The spoken language, as a code such as `en` or `pt-BR`, or an English name. Default: `auto`, detected."""
    task: Literal["transcribe", "translate"] = "transcribe"
    """`translate` writes English."""
    words: bool = False
    """Find the start and the end of every word."""
    prompt: str | None = None
    """Text that seems to come before the recording, to suggest spellings and style."""
    temperature: float = Field(default=0, ge=0, le=1)
    """Of a window's first attempt. One that is repetitive or unlikely is tried again 0.2 higher, up to 1."""
    no_fallback: bool = False
    """Keep each window's first attempt."""
    no_context: bool = False
    """Do not show a window the text before it."""
    seed: int = Field(default=0, ge=-(2**127), lt=2**128)
    """For attempts above temperature 0."""
    max_seconds: float | None = Field(default=None, gt=0)
    """Refuse a recording that is longer."""
