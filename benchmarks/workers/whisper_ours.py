from benchmarks.speech.worker import Heard, serve
from benchmarks.workers import settings
from npu_forward import Transcriber

transcriber = Transcriber.load(**settings())


def transcribe(path: str) -> Heard:
    heard = transcriber.transcribe(path, words=True, no_fallback=True)
    return heard.text, heard.language, [(word.word, word.start, word.end) for word in heard.words]


serve(transcribe)
