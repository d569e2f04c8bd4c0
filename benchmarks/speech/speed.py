"""Seconds from a file to its words beside faster-whisper in int8. They take turns, and each keeps its best time."""

import argparse
from pathlib import Path

from benchmarks.peers import Peers
from benchmarks.speech.listeners import MODELS, faster_whisper, ours
from npu_forward.machine import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print("| Model | Clip | Ours, s | faster-whisper, s | Ratio | Words: ours | faster-whisper |\n" + "|---" * 7 + "|")
    for model in given.models:
        with ours(model, given.threads) as one, faster_whisper(Peers(), model, given.threads) as other:
            for clip in given.clips:
                rounds = [(one.transcribe(clip), other.transcribe(clip)) for _ in range(given.rounds)]
                best = min(own["seconds"] for own, _ in rounds)
                rival = min(theirs["seconds"] for _, theirs in rounds)
                words = " | ".join(str(len(result["words"])) for result in rounds[-1])
                print(f"| {Path(model).name} | {clip.stem} | {best:.3f} | {rival:.3f} | {rival / best:.1f} | {words} |")


if __name__ == "__main__":
    main()
