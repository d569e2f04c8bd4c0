"""What a transcription gives, and the formats that it is written in. Times are in seconds."""

import html
import json
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, get_args

from npu_forward.errors import InputError
from npu_forward.runtime.speech.languages import NAMES

TranscriptFormat = Literal["text", "json", "srt", "vtt"]


@dataclass
class Word:
    word: str  # with the space before it, and with its punctuation
    start: float
    end: float
    probability: float


@dataclass
class Segment:
    seek: int  # where its window starts, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[int]
    # These four describe its whole window.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: list[Word] = field(default_factory=list)


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str  # a code such as "en"
    duration: float
    segments: list[Segment]
    task: str = "transcribe"
    has_words: bool = False

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words]

    def as_json(self) -> dict[str, Any]:
        """In the shape of OpenAI's `verbose_json`."""
        segments = []
        for index, segment in enumerate(self.segments):
            fields = {name: value for name, value in vars(segment).items() if name != "words"}
            segments.append({"id": index} | fields)
        result = {
            "task": self.task,
            "language": NAMES.get(self.language, self.language),
            "duration": self.duration,
            "text": self.text,
            "segments": segments,
        }
        if self.has_words:
            result["words"] = [asdict(word) | {"word": word.word.strip()} for word in self.words]
        return result

    def formatted(self, form: TranscriptFormat, max_chars: int | None = None) -> str:
        """`max_chars` cuts subtitles into shorter cues, between words, and so needs their times."""
        cues = self.segments
        if max_chars is not None:
            if max_chars < 1 or not self.has_words:
                raise InputError("max_chars must be positive, and needs a transcript made with words=True")
            cues = [cue for segment in self.segments for cue in _shorter_cues(segment, max_chars)]
        if form == "text":
            return f"{self.text}\n" if self.text else ""
        if form == "json":
            return json.dumps(self.as_json(), ensure_ascii=False) + "\n"
        if form == "srt":
            return "".join(_srt_cue(number, segment) for number, segment in enumerate(cues, 1))
        if form == "vtt":
            return "WEBVTT\n\n" + "".join(map(_vtt_cue, cues))
        raise InputError(f"the format {form!r} is not one of {', '.join(get_args(TranscriptFormat))}")


def _spelled(words: list[Word]) -> str:
    return "".join(word.word for word in words).strip()


def _grouped(units: list[list[Word]], limit: int) -> list[list[Word]]:
    """Joins each unit to the group before it, unless that would spell more than `limit` characters."""
    groups = units[:1]
    for unit in units[1:]:
        joined = groups[-1] + unit
        if len(_spelled(joined)) <= limit:
            groups[-1] = joined
        else:
            groups.append(unit)
    return groups


def _shorter_cues(segment: Segment, max_chars: int) -> list[Segment]:
    """As few cues as the limit allows, and about equally long."""
    # A cue must last some time, so a word that lasts none forms a unit with a neighbour.
    cuts = [at + 1 for at, word in enumerate(segment.words) if word.start < word.end][:-1]
    units = [segment.words[first:end] for first, end in pairwise([0, *cuts, len(segment.words)])]
    fewest = len(_grouped(units, max_chars))
    if fewest == 1:
        return [segment]
    # The lowest limit that needs no more cues makes them most even.
    for limit in range(max_chars + 1):
        even = _grouped(units, limit)
        if len(even) <= fewest:
            break
    return [
        replace(segment, start=words[0].start, end=words[-1].end, text=_spelled(words), words=words) for words in even
    ]


def _clock(seconds: float, point: str) -> str:
    """`point` comes before the milliseconds: SRT has a comma there, and WebVTT a full stop."""
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{point}{milliseconds:03}"


def _cue(segment: Segment, point: str, text: str) -> str:
    """A blank line would end the cue, so its text is one line."""
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}\n{' '.join(text.split())}\n\n"


def _srt_cue(number: int, segment: Segment) -> str:
    """SRT has no escapes, so an arrow in the text gets a dash that no parser takes for a timing line's."""
    return f"{number}\n{_cue(segment, ',', segment.text.replace('-->', '—>'))}"


def _vtt_cue(segment: Segment) -> str:
    """Word times become timestamp tags, each of which must be later than the last and inside the cue."""
    text, latest = "", segment.start
    for word in segment.words:
        spelling = word.word.lstrip()
        text += word.word.removesuffix(spelling)
        if latest < word.start < segment.end:
            text += f"<{_clock(word.start, '.')}>"
            latest = word.start
        text += html.escape(spelling, quote=False)
    return _cue(segment, ".", text or html.escape(segment.text, quote=False))
