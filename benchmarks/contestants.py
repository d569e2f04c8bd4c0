"""Runtimes as worker processes that all answer the same request, so that they can take turns within one run."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.peers import Peers

OURS, LLAMA_CPP, OPENVINO = "npu-forward", "llama.cpp", "OpenVINO GenAI"
_OPENVINO_SETTINGS = {
    "defaults": {},
    "f32, groups of 64": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64},
}


@dataclass(frozen=True)
class Timing:
    first: float  # seconds until every prompt has its first token
    total: float
    streams: int
    tokens: int  # of each stream

    @property
    def decode_rate(self) -> float:
        return self.streams * (self.tokens - 1) / (self.total - self.first)


@dataclass
class Contestant:
    """One runtime with one choice of settings. Its process lives inside a `with` block."""

    runtime: str
    variant: str
    python: Path | str
    worker: str
    settings: dict[str, Any]

    def __enter__(self) -> Self:
        command = [str(self.python), "-m", f"benchmarks.workers.{self.worker}", json.dumps(self.settings, default=str)]
        pipe, checkout = subprocess.PIPE, Path(__file__).parents[1]
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=checkout)
        self.generate([[1, 2, 3]], 2)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()

    def generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> Timing:
        """Greedy unless ours is given `options`, and past end tokens. Some runtimes remember prompts: give new ones."""
        time.sleep(0.03)  # the previous contestant's threads stop spinning
        print(json.dumps({"prompts": prompts, "tokens": tokens} | options), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError(f"{self.runtime} ({self.variant}) has died")
        return Timing(*json.loads(reply), len(prompts), tokens)


def ours(model: str, threads: int, variant: str = "", **options: Any) -> Contestant:
    settings = {"model": model, "threads": threads, "backend": "cpu", "speculate": "off", "prefix_cache_mb": 0}
    return Contestant(OURS, variant, sys.executable, "ours", settings | options)


def llama_cpp(peers: Peers, model: str, threads: int, kind: str = "q8_0", **settings: Any) -> list[Contestant]:
    """`settings` may have context, cache (such as "q8_0"), draft (a GGUF file) and draft_tokens."""
    settings |= {"model": peers.gguf(model, kind), "threads": threads}
    choices = [True] if "cache" in settings else [True, False]  # a quantised cache needs flash attention
    return [
        Contestant(LLAMA_CPP, f"flash attention {flash}", peers.llama_cpp, "llama", settings | {"flash": flash})
        for flash in choices
    ]


def openvino(peers: Peers, model: str, threads: int, weights: str = "int8", **settings: Any) -> list[Contestant]:
    """`settings` may have draft (an exported model) and draft_tokens."""
    settings["model"], python = peers.openvino_model(model, weights), peers.openvino
    return [
        Contestant(
            OPENVINO, name, python, "genai", settings | {"properties": {"INFERENCE_NUM_THREADS": threads} | more}
        )
        for name, more in _OPENVINO_SETTINGS.items()
    ]
