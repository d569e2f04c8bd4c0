"""Speech runtimes as worker processes: greedy, with word times, and with the language detected."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.contestants import OURS
from benchmarks.peers import Peers
from npu_forward.packs.sources import source_of

REFERENCE, FASTER_WHISPER = "openai-whisper", "faster-whisper"
MODELS = ["openai/whisper-tiny", "openai/whisper-base"]


@dataclass
class Listener:
    """Its process lives inside a `with` block."""

    runtime: str
    python: Path | str
    worker: str
    settings: dict[str, Any]

    def __enter__(self) -> Self:
        command = [str(self.python), "-m", f"benchmarks.speech.{self.worker}", json.dumps(self.settings, default=str)]
        pipe, checkout = subprocess.PIPE, Path(__file__).parents[2]
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=checkout)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()

    def transcribe(self, audio: Path) -> dict[str, Any]:
        """`seconds` from the file's path to its `text`, `language` and `words` (spelling, start, end)."""
        time.sleep(0.03)  # the previous listener's threads stop spinning
        print(json.dumps(str(audio.resolve())), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError(f"{self.runtime} has died")
        return json.loads(reply)


def _environment(peers: Peers) -> Path:
    return peers.environment("whisper", "torch==2.13.0", "openai-whisper", "faster-whisper", "transformers")


def ours(model: str, threads: int) -> Listener:
    return Listener(OURS, sys.executable, "worker_ours", {"model": model, "threads": threads, "backend": "cpu"})


def reference(peers: Peers, model: str, threads: int) -> Listener:
    settings = {"checkpoint": source_of(model).fetch()[0], "threads": threads}
    return Listener(REFERENCE, _environment(peers), "worker_openai", settings)


def faster_whisper(peers: Peers, model: str, threads: int) -> Listener:
    python, folder = _environment(peers), peers.folder / f"{Path(model).name}.int8.ctranslate2"
    if not folder.exists():
        partial, converter = folder.with_suffix(".partial"), python.with_name("ct2-transformers-converter")
        files = ["--model", source_of(model).fetch()[0], "--output_dir", partial, "--copy_files", "tokenizer.json"]
        subprocess.run([converter, *files, "--quantization", "int8", "--force"], check=True, stdout=sys.stderr)
        partial.rename(folder)
    return Listener(FASTER_WHISPER, python, "worker_faster", {"model": folder, "threads": threads})
