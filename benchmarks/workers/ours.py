import time

from benchmarks.workers import serve, settings
from npu_forward import Engine

engine = Engine.load(**settings())


def generate(prompts: list[list[int]], tokens: int, **options: object) -> float:
    generation, first_tokens_at = engine.prepare(prompts, max_tokens=tokens, ignore_eos=True, **options), None
    for _ in engine.follow(generation):
        if first_tokens_at is None and all(answer.timings for answer in generation.answers):
            first_tokens_at = time.perf_counter()
    assert all(len(answer.tokens) == tokens for answer in generation.answers)
    return first_tokens_at


serve(generate)
