"""Speculative decoding beside plain decoding, ours and the peers': with a draft model, and by prompt lookup."""

import argparse
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import contestants
from benchmarks.contestants import Contestant
from benchmarks.peers import Peers
from npu_forward.machine import usable_cores
from npu_forward.runtime.importing.importer import open_pack
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.chat_encoder import ChatEncoder
from npu_forward.runtime.text.tokenizer import Tokenizer

CHAT = [
    "Why do leaves change colour in autumn?",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for a quick vegetarian dinner.",
    "Tell a short story about a lighthouse keeper.",
    "What is the difference between a virus and a bacterium?",
    "Draft an email asking a landlord to repair the heating.",
    "A train covers 180 km in 2.5 hours. What is its speed? Explain each step.",
    "Plan a three-day trip to Lisbon.",
    "Explain recursion to a ten-year-old.",
    "Write a poem about the first snow.",
    "What caused the fall of the Western Roman Empire?",
    "How do I undo my last git commit, and what are the risks?",
    "Compare renting a home with buying one.",
    "Write an SQL query for the five customers who spent the most, and explain it.",
    "Suggest a training plan for a first 10 km run.",
    "¿Cuáles son las ventajas de aprender un segundo idioma?",
    "How does a refrigerator work?",
    "I cannot sleep before exams. What can I do?",
    "Brainstorm names and slogans for a bicycle repair shop.",
    "Describe the rules of chess briefly.",
]
EDITS = [
    "Repeat this text word for word:\n\n{prose}",
    "Correct the spelling and punctuation of this text, and change nothing else:\n\n{prose}",
    "Quote the following passage in full, inside quotation marks:\n\n{prose}",
    "Add a comment to the top of this code, and print all of it:\n\n```python\n{code}\n```",
    "Print this code again with the variable `rates` renamed to `speeds`:\n\n```python\n{code}\n```",
]


def decode_rates(field: Sequence[Contestant], prompts: list[list[int]], tokens: int, **options: object) -> list[float]:
    """Each contestant's tokens per second over all the prompts, taking turns on each."""
    seconds = [0.0] * len(field)
    with contextlib.ExitStack() as running:
        for contestant in field:
            running.enter_context(contestant)
        for prompt in prompts:
            for index, contestant in enumerate(field):
                timing = contestant.generate([prompt], tokens, **options)
                seconds[index] += timing.total - timing.first
    return [len(prompts) * (tokens - 1) / spent for spent in seconds]


def report(task: str, field: Sequence[Contestant], rates: list[float]) -> None:
    for contestant, rate in zip(field, rates, strict=True):
        print(f"| {task} | {contestant.runtime} | {contestant.variant} | {rate:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose to edit and quote")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", default=["chat", "editing", "unpredictable"])
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    model, threads, tokenizer = given.model, usable_cores(), Tokenizer(TextAssets.of(open_pack(given.model)))

    def chats(messages: list[str]) -> list[list[int]]:
        return [ChatEncoder(tokenizer).encode([{"role": "user", "content": message}], {}) for message in messages]

    def ours(variant: str, **options: object) -> Contestant:
        return contestants.ours(model, threads, variant, **options)

    def fastest(settings: list[Contestant]) -> Contestant:
        """Tried on two prompts, so that only one of each peer's settings has to run on all."""
        rates = decode_rates(settings, chats(CHAT[:2]), given.tokens // 2)
        return settings[rates.index(max(rates))]

    def with_drafts(peer: Contestant, draft: Path) -> list[Contestant]:
        return [
            replace(
                peer,
                variant=f"{peer.variant}, {n} drafted",
                settings=peer.settings | {"draft": draft, "draft_tokens": n},
            )
            for n in (2, 4)
        ]

    plain, drafting = [], []
    if not given.no_peers:
        folder = Peers()
        plain = [fastest(peer(folder, model, threads)) for peer in (contestants.llama_cpp, contestants.openvino)]
        drafts = folder.gguf(given.draft), folder.openvino_model(given.draft)
        drafting = [fastest(with_drafts(peer, draft)) for peer, draft in zip(plain, drafts, strict=True)]

    print("| Task | Runtime | Settings | Tokens per second |\n|---|---|---|--:|")
    if "chat" in given.tasks:
        field = [ours("off"), ours("lookup", speculate="auto"), ours("draft", speculate="auto", draft=given.draft)]
        field += plain + drafting
        report("chat", field, decode_rates(field, chats(CHAT), given.tokens))
    if "editing" in given.tasks:
        paragraphs = [line.strip() for line in given.text.read_text("utf-8").splitlines() if 700 < len(line) < 1000]
        code = Path(__file__).with_name("race.py").read_text().partition("def race")[2]
        edits = [
            edit.format(prose=prose, code=f"def race{code}") for edit, prose in zip(EDITS, paragraphs, strict=False)
        ]
        field = [ours("off"), ours("lookup", speculate="auto"), *plain]
        report("editing", field, decode_rates(field, chats(edits), 2 * given.tokens))
    if "unpredictable" in given.tasks:
        field = [ours("off"), ours("lookup", speculate="auto"), ours("draft", speculate="auto", draft=given.draft)]
        report("unpredictable", field, decode_rates(field, chats(CHAT[:8]), 2 * given.tokens, temperature=3, seed=1))


if __name__ == "__main__":
    main()
