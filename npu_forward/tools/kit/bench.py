"""npu-kit bench: this machine's speed with one model."""

import json
import random
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from cyclopts import Parameter

from npu_forward.errors import ForwardError
from npu_forward.log import logger
from npu_forward.progress import track
from npu_forward.settings import read_settings
from npu_forward.tools.command import Loading, LogFormat, ModelName, given

if TYPE_CHECKING:
    from npu_forward.runtime.engine import Engine

_ROUNDS = 3
_ROUNDS_ON_BOTH = 6  # the first ones measure the routes and upload the weights
_BOTH = "xdna+cpu"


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


class _Figure(NamedTuple):
    tokens_per_second: float
    npu_share: float  # of the multiplications in the last pass


class _Report(NamedTuple):
    backend: str
    threads: int
    figures: dict[_Work, _Figure]


def _npu_share(shapes: list[dict[str, Any]]) -> float:
    """Over one projection of each shape, as `Lease.describe` lists them."""
    on_npu = total = 0.0
    for shape in shapes:
        if plan := shape["last_plan"]:
            multiplications = plan["rows"] * shape["inputs"] * shape["outputs"]
            on_npu += plan["npu_share"] * multiplications
            total += multiplications
    return on_npu / total if total else 0.0


def _measure(model: str, options: dict[str, Any]) -> _Report:
    from npu_forward.runtime.engine import Engine

    with Engine.load(model, **{"speculate": "off", "prefix_cache_mb": 0} | options) as engine:
        forward = engine.batcher.forward
        works = [work for work in _WORK if work.prompt_tokens + work.new_tokens <= forward.context]
        rounds = _ROUNDS_ON_BOTH if forward.lease.describe()["backend"] == _BOTH else _ROUNDS
        figures = dict.fromkeys(works, _Figure(0.0, 0.0))
        for work in track(works * rounds, "measuring"):
            rate = _tokens_per_second(engine, work)
            figures[work] = max(figures[work], _Figure(rate, _npu_share(forward.lease.describe()["shapes"])))
        return _Report(forward.lease.describe()["backend"], forward.lease.threads, figures)


def _each_alone(model: str, options: dict[str, Any]) -> dict[str, _Report]:
    """The NPU is left out if it cannot take the whole model, or if NPU_SHARE would divide its launches."""
    reports = {"cpu": _measure(model, options | {"backend": "cpu"})}
    if read_settings().share:
        logger().warning("the NPU is not measured alone while NPU_SHARE is set")
        return reports
    try:
        reports["npu"] = _measure(model, options | {"backend": "xdna"})
    except ForwardError as error:
        logger().warning(f"the NPU cannot be measured alone: {error}")
    return reports


def _as_json(report: _Report, alone: dict[str, _Report]) -> list[dict[str, Any]]:
    results = []
    for work, figure in report.figures.items():
        result = work._asdict() | figure._asdict()
        for device, its_report in alone.items():
            result[f"{device}_alone"] = its_report.figures[work].tokens_per_second
        results.append(result)
    return results


def _print_table(report: _Report, alone: dict[str, _Report]) -> None:
    if alone:
        headings = [f"{device.upper()} alone" for device in alone] + ["both"]
        print(" " * 22 + "".join(f"{heading:>10}" for heading in headings))
    for work, figure in report.figures.items():
        size = f"{work.prompt_tokens} tokens" if work.new_tokens == 1 else f"{work.streams} stream(s)"
        rates = "".join(f"{each.figures[work].tokens_per_second:10,.1f}" for each in [*alone.values(), report])
        share = f", {figure.npu_share:.0%} on the NPU" if alone or 0 < figure.npu_share < 1 else ""
        print(f"{work.name:8}{size:14}{rates} tokens/s{share}")


def bench(
    *,
    model: ModelName,
    as_json: Annotated[bool, Parameter(name="--json", help="Print one JSON object.")] = False,
    log_format: LogFormat = "text",
    loading: Loading = None,
) -> None:
    """Measure prefill, decode and concurrent decode: the best of several rounds, on random ids, without speculation.

    With an NPU, it measures the CPU alone, the NPU alone and both together.
    """
    from npu_forward.kernels.vector.dots import FORM

    options = given(loading)
    report = _measure(model, options)
    alone = _each_alone(model, options) if report.backend == _BOTH else {}
    if as_json:
        setting = {"model": model, "backend": report.backend, "vectors": FORM, "threads": report.threads}
        print(json.dumps(setting | {"results": _as_json(report, alone)}))
    else:
        print(f"{model} on {report.backend} ({FORM}, {report.threads} threads)")
        _print_table(report, alone)
