"""npu-kit bench: this machine's speed with one model."""

import json
import random
from typing import TYPE_CHECKING, Annotated, NamedTuple

from cyclopts import Parameter

from npu_forward.progress import track
from npu_forward.tools.command import Loading, LogFormat, ModelName, given

if TYPE_CHECKING:
    from npu_forward.runtime.engine import Engine

_ROUNDS = 3


class _Work(NamedTuple):
    name: str
    prompt_tokens: int
    new_tokens: int  # 1 measures prefill, more measures decode
    streams: int


_WORK = [
    _Work("prefill", 17, 1, 1),
    _Work("prefill", 512, 1, 1),
    _Work("prefill", 2048, 1, 1),
    _Work("decode", 17, 33, 1),
    _Work("decode", 17, 33, 8),
]


def _tokens_per_second(engine: "Engine", work: _Work) -> float:
    vocabulary = range(engine.batcher.forward.vocabulary)
    prompts = [random.choices(vocabulary, k=work.prompt_tokens) for _ in range(work.streams)]
    timings = [done.timings for done in engine.generate_batch(prompts, max_tokens=work.new_tokens, ignore_eos=True)]
    if work.new_tokens == 1:
        return work.prompt_tokens / timings[0]["prompt_ms"] * 1e3
    return work.streams * (work.new_tokens - 1) / max(timing["predicted_ms"] for timing in timings) * 1e3


def bench(
    *,
    model: ModelName,
    as_json: Annotated[bool, Parameter(name="--json", help="Print one JSON object.")] = False,
    log_format: LogFormat = "text",
    loading: Loading = None,
) -> None:
    """Measure prefill, decode and concurrent decode: the best of three rounds, on random ids, without speculation."""
    from npu_forward.kernels.vector.dots import FORM
    from npu_forward.runtime.engine import Engine

    with Engine.load(model, **{"speculate": "off", "prefix_cache_mb": 0} | given(loading)) as engine:
        forward = engine.batcher.forward
        rates = {work: 0.0 for work in _WORK if work.prompt_tokens + work.new_tokens <= forward.context}
        for work in track(list(rates) * _ROUNDS, "measuring"):
            rates[work] = max(rates[work], _tokens_per_second(engine, work))
        backend, threads = forward.lease.describe()["backend"], forward.lease.threads
    if as_json:
        results = [work._asdict() | {"tokens_per_second": rate} for work, rate in rates.items()]
        print(json.dumps({"model": model, "backend": backend, "vectors": FORM, "threads": threads, "results": results}))
        return
    print(f"{model} on {backend} ({FORM}, {threads} threads)")
    for work, rate in rates.items():
        size = f"{work.prompt_tokens} tokens" if work.new_tokens == 1 else f"{work.streams} stream(s)"
        print(f"{work.name:8}{size:14}{rate:10,.1f} tokens/s")
