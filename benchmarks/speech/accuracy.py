"""Word error rates, and how far word edges lie from those of openai-whisper in float32 on the same weights."""

import argparse
import difflib
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import Peers
from benchmarks.speech.listeners import MODELS, Listener, faster_whisper, ours, reference
from npu_forward.machine import usable_cores

_CLOSE = 0.0401  # 40 ms, and a little for rounding
_START, _END = 1, 2  # in a word, after its spelling


def plain_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower().replace("'", "").replace("\u0451", "\u0435"))  # Russian may omit the dots


def word_errors(truth: list[str], heard: list[str]) -> int:
    """Substitutions, insertions and deletions: the edit distance, worked out a row of its table at a time."""
    columns = np.arange(len(heard) + 1)
    words = np.array(heard, str)
    distances = columns  # from the true words so far to each beginning of `heard`
    for count, word in enumerate(truth, 1):
        by_deletion = distances[1:] + 1
        by_substitution = distances[:-1] + np.where(words == word, 0, 1)
        row = np.r_[count, np.minimum(by_deletion, by_substitution)]
        # By insertions, a cell costs at most any cell to its left, plus the distance between the two.
        distances = np.minimum.accumulate(row - columns) + columns
    return int(distances[-1])


def edge_distances(expected: list[Any], found: list[Any]) -> list[float]:
    """For the start and the end of each word that both heard."""
    spellings = [[" ".join(plain_words(word[0])) for word in words] for words in (expected, found)]
    matches = difflib.SequenceMatcher(None, *spellings, autojunk=False).get_matching_blocks()
    pairs = [(expected[left + at], found[right + at]) for left, right, size in matches for at in range(size)]
    return [abs(one[edge] - other[edge]) for one, other in pairs for edge in (_START, _END)]


def _remembered(peers: Peers, listener: Listener, model: str, clips: list[Path]) -> list[dict[str, Any]]:
    """A peer's transcripts, which are slow to make and do not change."""
    digests = [hashlib.sha256(clip.read_bytes()).hexdigest()[:16] for clip in clips]
    paths = [peers.folder / f"{Path(model).name}.{listener.runtime}.{digest}.json" for digest in digests]
    missing = [(clip, path) for clip, path in zip(clips, paths, strict=True) if not path.exists()]
    if missing:
        with listener:
            for clip, path in missing:
                path.write_text(json.dumps(listener.transcribe(clip)))
    return [json.loads(path.read_text()) for path in paths]


def _row(clips: list[Path], expected: list[dict[str, Any]], *others: list[dict[str, Any]]) -> list[str]:
    truths = [plain_words(clip.with_suffix(".txt").read_text("utf-8")) for clip in clips]
    true_words = sum(map(len, truths))
    cells = [str(true_words)]
    for results in (expected, *others):
        errors = sum(map(word_errors, truths, [plain_words(result["text"]) for result in results]))
        cells.append(f"{errors / true_words:.1%}")
    for results in others:
        pairs = zip(expected, results, strict=True)
        distances = np.concatenate([edge_distances(one["words"], other["words"]) for one, other in pairs])
        cells.append(f"{np.mean(distances < _CLOSE):.1%}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="each with its text in a .txt; NAME-TAKE files share a row")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    given, peers = parser.parse_args(), Peers()
    print("| Model | Clip | Words | WER: reference | ours | faster-whisper | Close edges: ours | faster-whisper |")
    print("|---" * 8 + "|")
    for model in given.models:
        expected = _remembered(peers, reference(peers, model, given.threads), model, given.clips)
        rival = _remembered(peers, faster_whisper(peers, model, given.threads), model, given.clips)
        with ours(model, given.threads) as listener:
            found = [listener.transcribe(clip) for clip in given.clips]
        takes: dict[str, list[int]] = {}  # each name's clips, by their place in the list
        for index, clip in enumerate(given.clips):
            takes.setdefault(re.sub(r"-\d+$", "", clip.stem), []).append(index)
        for name, indices in takes.items():
            cells = _row(
                [given.clips[index] for index in indices],
                [expected[index] for index in indices],
                [found[index] for index in indices],
                [rival[index] for index in indices],
            )
            print("|", " | ".join([Path(model).name, name, *cells]), "|")


if __name__ == "__main__":
    main()
