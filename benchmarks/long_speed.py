"""Prefill of a long prompt, and decode at that depth with each cache format, beside llama.cpp and OpenVINO GenAI."""

import argparse
from pathlib import Path

import psutil

from benchmarks import contestants
from benchmarks.peers import Peers
from benchmarks.race import excerpts
from npu_forward.machine import usable_cores

PEERS = ["llama.cpp", "llama.cpp-q8_0", "openvino"]  # the second has an 8-bit cache, as OpenVINO has by default


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose that is longer than the prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--kv", nargs="*", default=["16bit", "u8", "u4"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()

    model, threads, peers = given.model, given.threads, Peers()
    context = given.tokens + 256  # with room for the answer
    field = [contestants.ours(model, threads, kv, kv=kv) for kv in given.kv]
    if "llama.cpp" in given.peers:
        field += contestants.llama_cpp(peers, model, threads, context=context)
    if "llama.cpp-q8_0" in given.peers:
        [quantised] = contestants.llama_cpp(peers, model, threads, context=context, cache="q8_0")
        quantised.variant = "q8_0 cache"
        field.append(quantised)
    if "openvino" in given.peers:
        field += contestants.openvino(peers, model, threads)
    cut = excerpts(model, given.text)
    prompts = [cut(given.tokens) for _ in range(given.rounds)]
    print("| Runtime | Setting | Prefill, tokens/s | Decode, tokens/s | Memory, MB |\n|---|---|--:|--:|--:|")
    for contestant in field:
        with contestant:
            timings = [contestant.generate([prompt], 49) for prompt in prompts]
            memory = psutil.Process(contestant.process.pid).memory_info().rss / 1e6
        prefill = given.tokens / min(timing.first for timing in timings)
        decode = max(timing.decode_rate for timing in timings)
        print(
            f"| {contestant.runtime} | {contestant.variant} | {prefill:,.0f} | {decode:.1f} | {memory:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
