"""forward-serve over loopback: beside the Python API, with many streams, with each feature, and on a second turn."""

import argparse
import contextlib
import itertools
import json
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import contestants
from benchmarks.race import excerpts
from npu_forward.machine import usable_cores
from npu_forward.runtime.importing.importer import open_pack
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.chat_encoder import ChatEncoder
from npu_forward.runtime.text.tokenizer import Tokenizer
from tests.support.server import Server, serving

QUESTION_TOKENS = 8  # 20 or so with the template
_RECORD = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
_RECORDS = {"type": "array", "items": _RECORD | {"required": ["name", "age"]}, "minItems": 100}
_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": _RECORDS}}}
_SAMPLED = {"temperature": 0.8, "top_p": 0.95, "frequency_penalty": 0.2}
SECOND_TURN = "second turn"
CELLS = {  # streams, and the request's fields
    "1 stream": (1, {}),
    "1 request, not streamed": (1, {"stream": False}),
    "1 stream, JSON schema": (1, _JSON),
    "1 stream, 5 logprobs": (1, {"logprobs": True, "top_logprobs": 5}),
    "8 streams": (8, {}),
    "8 streams, JSON schema": (8, _JSON),
    "8 streams, 5 logprobs": (8, {"logprobs": True, "top_logprobs": 5}),
    "8 streams, top-p and a penalty": (8, _SAMPLED),
    "32 streams": (32, {}),
}


def chat(question: str) -> list[dict]:
    return [{"role": "system", "content": "Answer."}, {"role": "user", "content": question}]


def ask(server: Server, body: dict) -> int:
    """Read and decode a whole reply, and return how many tokens it had."""
    body = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}} | body
    with contextlib.closing(server.send("/v1/chat/completions", body)) as connection:
        lines = (line.removeprefix(b"data: ") for line in connection.getresponse())
        return [json.loads(line) for line in lines if line.startswith(b"{")][-1]["usage"]["completion_tokens"]


def http_rate(server: Server, questions: list[str], tokens: int, fields: dict) -> float:
    """Tokens per second of all the clients together, from the first request to the last token."""
    bodies = [{"messages": chat(each), "max_tokens": tokens} | fields for each in questions]
    with ThreadPoolExecutor(len(bodies)) as clients:
        started = time.perf_counter()
        generated = sum(clients.map(lambda body: ask(server, body), bodies))
        return generated / (time.perf_counter() - started)


def two_turns(server: Server, document: str) -> tuple[float, float, int]:
    """Seconds to the first token of a long chat and of its next turn, and the second turn's prompt tokens."""
    messages, waits = [{"role": "user", "content": f"{document}\n\nWhat is this about?"}], []
    for _ in range(2):
        started, pieces = time.perf_counter(), []
        for chunk in server.chat(messages, max_tokens=32, stream=True, stream_options={"include_usage": True}):
            if not pieces:
                waits.append(time.perf_counter() - started)
            pieces += [choice.delta.content or "" for choice in chunk.choices]
        messages += [{"role": "assistant", "content": "".join(pieces)}, {"role": "user", "content": "Say more."}]
    return waits[0], waits[1], chunk.usage.prompt_tokens


def print_table(rates: dict[str, list[tuple[float, float]]]) -> None:
    """Medians over the rounds. A ratio is taken within each round, and the last column against the first row."""
    print("| Work | Tokens/s | Over the Python API | Over the first row |\n|---|--:|--:|--:|")
    for name, rounds in rates.items():
        pairs = zip(rounds, next(iter(rates.values())), strict=True)
        figures = [(served, served / direct, served / first) for (served, direct), (first, _) in pairs]
        print("| {} | {:,.0f} | {:.2f} | {:.2f} |".format(name, *map(statistics.median, zip(*figures, strict=True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose to cut prompts from, of 3,000 tokens or more")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--cells", nargs="*", choices=[*CELLS, SECOND_TURN], default=[*CELLS, SECOND_TURN])
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()

    tokenizer = Tokenizer(TextAssets.of(open_pack(given.model)))
    cut, decode = excerpts(given.model, given.text), tokenizer.decode
    options = ["--threads", given.threads, "--backend", "cpu", "--speculate", "off"]
    with serving(given.model, *options) as server, contestants.ours(given.model, given.threads) as python:
        rates = defaultdict(list)  # of HTTP and of Python. Cells take turns, because the machine's speed drifts.
        for _, name in itertools.product(range(given.rounds), [name for name in given.cells if name in CELLS]):
            streams, fields = CELLS[name]
            questions = [decode(cut(QUESTION_TOKENS)) for _ in range(streams)]
            direct = python.generate(
                [ChatEncoder(tokenizer).encode(chat(each), {}) for each in questions], given.tokens
            ).total
            rates[name].append((http_rate(server, questions, given.tokens, fields), streams * given.tokens / direct))
        print_table(rates)
        if SECOND_TURN in given.cells:
            turns = [two_turns(server, decode(cut(1920))) for _ in range(given.rounds)]
            cold, warm, tokens = map(statistics.median, zip(*turns, strict=True))
            print(f"\nA chat of {tokens:,.0f} tokens: {cold * 1e3:,.0f} ms to the first token when cold, and")
            print(f"{warm * 1e3:,.0f} ms on its second turn, which is {cold / warm:.0f} times sooner.")


if __name__ == "__main__":
    main()
