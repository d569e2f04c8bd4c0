"""Runtimes as worker processes that all answer the same request, so that they can take turns within one run."""

import sys
from dataclasses import dataclass
from typing import Any, Self

from benchmarks.peers import Peers
from benchmarks.process import WorkerProcess

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
OURS, LLAMA_CPP, OPENVINO = "npu-forward", "llama.cpp", "OpenVINO GenAI"
OPENVINO_SETTINGS = {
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


class Contestant(WorkerProcess):
    """One runtime with one choice of settings."""

    def __enter__(self) -> Self:
        super().__enter__().generate([[1, 2, 3]], 2)
        return self

    def generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> Timing:
        """Greedy unless ours is given `options`, and past end tokens. Some runtimes remember prompts: give new ones."""
        return Timing(*self.ask({"prompts": prompts, "tokens": tokens} | options), len(prompts), tokens)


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
    field = []
    for name, properties in OPENVINO_SETTINGS.items():
        with_threads = properties | {"INFERENCE_NUM_THREADS": threads}
        field.append(Contestant(OPENVINO, name, python, "genai", settings | {"properties": with_threads}))
    return field
