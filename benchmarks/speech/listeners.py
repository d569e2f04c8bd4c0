"""Speech runtimes as worker processes: greedy, with word times, and with the language detected."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.contestants import OURS
from benchmarks.peers import Peers
from benchmarks.process import WorkerProcess
from npu_forward.packs.readers.sources import source_of

REFERENCE, FASTER_WHISPER = "openai-whisper", "faster-whisper"
MODELS = ["openai/whisper-tiny", "openai/whisper-base"]


class Listener(WorkerProcess):
    def transcribe(self, audio: Path) -> dict[str, Any]:
        """`seconds` from the file's path to its `text`, `language` and `words` (spelling, start, end)."""
        return self.ask(str(audio.resolve()))


def _environment(peers: Peers) -> Path:
    return peers.environment("whisper", "torch==2.13.0", "openai-whisper", "faster-whisper", "transformers")


def ours(model: str, threads: int) -> Listener:
    return Listener(OURS, model, sys.executable, "whisper_ours", {"model": model, "threads": threads, "backend": "cpu"})


def reference(peers: Peers, model: str, threads: int) -> Listener:
    settings = {"checkpoint": source_of(model).fetch()[0], "threads": threads}
    variables = {"NUMBA_NUM_THREADS": str(threads)}  # its Numba code shares OpenMP with PyTorch, and resets the count
    return Listener(REFERENCE, model, _environment(peers), "whisper_openai", settings, variables)


def faster_whisper(peers: Peers, model: str, threads: int) -> Listener:
    python, folder = _environment(peers), peers.folder / f"{Path(model).name}.int8.ctranslate2"
    if not folder.exists():
        partial, converter = folder.with_suffix(".partial"), python.with_name("ct2-transformers-converter")
        files = ["--model", source_of(model).fetch()[0], "--output_dir", partial, "--copy_files", "tokenizer.json"]
        subprocess.run([converter, *files, "--quantization", "int8", "--force"], check=True, stdout=sys.stderr)
        partial.rename(folder)
    return Listener(FASTER_WHISPER, model, python, "whisper_faster", {"model": folder, "threads": threads})
