from pathlib import Path

import torch
from faster_whisper import decode_audio  # the package's own loader needs the ffmpeg program

from benchmarks.speech.openai_model import load_model
from benchmarks.speech.worker import Heard, serve
from benchmarks.workers import settings

torch.set_num_threads(settings()["threads"])
model = load_model(Path(settings()["checkpoint"]))


def transcribe(path: str) -> Heard:
    heard = model.transcribe(decode_audio(path), temperature=0, word_timestamps=True, fp16=False)
    words = [(word["word"], word["start"], word["end"]) for segment in heard["segments"] for word in segment["words"]]
    return heard["text"], heard["language"], words


serve(transcribe)
