"""Time and peak memory as a recording grows: a WAV clip is repeated, and each length gets a process of its own."""

import argparse
import re
import tempfile
import wave
from pathlib import Path

from benchmarks.speech.listeners import MODELS, ours
from npu_forward.machine import usable_cores


def write_repeated(clip: Path, path: Path, minutes: float) -> None:
    with wave.open(str(clip)) as source, wave.open(str(path), "wb") as target:
        target.setparams(source.getparams())
        frames = round(minutes * 60 * source.getframerate())
        for first in range(0, frames, source.getnframes()):
            source.rewind()
            target.writeframes(source.readframes(frames - first))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--minutes", type=float, nargs="+", default=[6, 60])
    parser.add_argument("--model", default=MODELS[0])
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    print("| Minutes | Seconds | Seconds per minute | Peak memory, MB | Words |\n" + "|---" * 5 + "|")
    for minutes in given.minutes:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file, ours(given.model, given.threads) as listener:
            write_repeated(given.clip, Path(file.name), minutes)
            heard = listener.transcribe(Path(file.name))
            status = Path(f"/proc/{listener.process.pid}/status").read_text()
        seconds = heard["seconds"]
        peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024  # the most resident memory, from kB to MB
        print(f"| {minutes:g} | {seconds:.1f} | {seconds / minutes:.2f} | {peak:.0f} | {len(heard['words'])} |")


if __name__ == "__main__":
    main()
