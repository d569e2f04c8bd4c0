"""Plants a passkey in a long text and asks for it, with sparse prefill and with eviction.

Eviction gets a quarter of the prompt, and is compared with keeping only the start and the end of it.
"""

import argparse
import dataclasses
import random
from collections.abc import Iterator
from pathlib import Path

from npu_forward import Engine
from npu_forward.machine import usable_cores
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer

MARK = "<<passkey>>"
QUESTION = "What is the passkey that was mentioned in the text above?"


def planted(engine: Engine, text: list[int], tokens: int, depth: float, key: int) -> list[int]:
    """A chat of this many tokens, which ends inside the answer."""
    encode = engine.tokenizer.encode_bare
    question = engine.encode([{"role": "user", "content": f"{MARK}\n\n{QUESTION}"}])
    chat = engine.tokenizer.decode(question, True)  # with its special tokens
    opening, closing = (encode(part) for part in f"{chat}The passkey is".split(MARK))
    needle = encode(f"\n\nThe passkey is {key}. Remember it. {key} is the passkey.\n\n")
    filler = text[: tokens - len(opening) - len(closing) - len(needle)]
    cut = int(depth * len(filler))
    return opening + filler[:cut] + needle + filler[cut:] + closing


def engines(given: argparse.Namespace) -> Iterator[tuple[str, Engine]]:
    def load(**options: object) -> Engine:
        return Engine.load(given.model, backend="cpu", threads=given.threads, prefix_cache_mb=0, **options)

    yield "dense", load(speculate="off")
    for threshold in given.thresholds:
        yield f"sparse {threshold}", load(sparse_prefill=threshold)
    if given.eviction:
        yield "eviction by score", load(kv_budget=given.tokens // 4)
        engine = load(kv_budget=given.tokens // 4)
        forward = engine.batcher.forward
        rule = forward.eviction
        # When the recent tokens take all of the budget that the start leaves, scores decide nothing.
        forward.eviction = dataclasses.replace(rule, recent=rule.budget - rule.start)
        yield "start and end only", engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose that is longer than the prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--thresholds", type=float, nargs="*", default=[0.9])
    parser.add_argument("--eviction", action="store_true")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()

    field = dict(engines(given))
    chance = random.Random(given.seed)
    text = Tokenizer(TextAssets.of(field["dense"].pack)).encode(given.text.read_text("utf-8"))
    if len(text) <= given.tokens:
        parser.error(f"{given.text} has only {len(text)} tokens")
    found = {name: [] for name in field}
    seconds = {name: [] for name in field}
    for trial in range(given.trials):
        key = chance.randrange(10_000, 100_000)
        start = chance.randrange(len(text) - given.tokens)
        depth = (trial + chance.random()) / given.trials  # the trials spread evenly over the prompt
        prompt = planted(field["dense"], text[start:], given.tokens, depth, key)
        for name, engine in field.items():
            done = engine.generate(prompt, max_tokens=10)
            found[name].append(str(key) in done.text)
            seconds[name].append(done.timings["prompt_ms"] / 1e3)
            print(f"depth {depth:.2f}, {name}: {key} -> {done.text!r} after {seconds[name][-1]:.2f} s", flush=True)
    print("\n| Setting | Found | Prefill, best of the trials |\n|---|--:|--:|")
    for name in field:
        speed = f"{min(seconds[name]):.2f} s ({min(seconds['dense']) / min(seconds[name]):.2f}x)"
        print(f"| {name} | {sum(found[name])} of {given.trials} | {speed} |")


if __name__ == "__main__":
    main()
