from faster_whisper import WhisperModel

from benchmarks.speech.worker import Heard, serve
from benchmarks.workers import settings

model = WhisperModel(settings()["model"], device="cpu", compute_type="int8", cpu_threads=settings()["threads"])


def transcribe(path: str) -> Heard:
    pending, about = model.transcribe(path, beam_size=1, temperature=0, word_timestamps=True)
    segments = list(pending)
    words = [(word.word, word.start, word.end) for segment in segments for word in segment.words]
    return "".join(segment.text for segment in segments), about.language, words


serve(transcribe)
