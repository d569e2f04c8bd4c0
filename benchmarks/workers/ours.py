from benchmarks.workers import serve, settings
from npu_forward import Engine

engine = Engine.load(**settings())


def generate(prompts: list[list[int]], tokens: int, **options: object) -> float:
    answers = engine.submit(prompts, max_tokens=tokens, ignore_eos=True, **options)
    for _ in engine.follow(answers):
        pass
    assert all(len(answer.ids) == tokens for answer in answers)
    return max(answer.sequence.prompt_done for answer in answers)


serve(generate)
