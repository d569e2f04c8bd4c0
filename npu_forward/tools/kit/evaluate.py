"""npu-kit eval: what a weight type or a cache setting costs in accuracy."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from npu_forward.errors import InputError
from npu_forward.runtime.options import LoadOptions
from npu_forward.tools.command import Loading, LogFormat, ModelName, given

_CACHE_SETTINGS = ("kv", "kv_keys", "kv_group")
_UNMEASURABLE = ("kv_budget", "sparse_prefill")
_LINES = {
    "tokens": "tokens                {:,}",
    "perplexity": "perplexity            {:.3f}",
    "reference_perplexity": "reference perplexity  {:.3f}",
    "mean_kl": "mean KL               {:.5f}",
    "p99_kl": "99th percentile KL    {:.5f}",
    "same_top_token": "same top token        {:.1%}",
}
AtLeastTwo = Annotated[int, Parameter(validator=validators.Number(gte=2))]


def _changes_cache(options: dict[str, Any]) -> bool:
    return any(options.get(name) not in (None, LoadOptions.model_fields[name].default) for name in _CACHE_SETTINGS)


def eval_(
    *,
    model: ModelName,
    text: Path,
    against: str | None = None,
    tokens: AtLeastTwo = 8192,
    window: AtLeastTwo = 1024,
    as_json: Annotated[bool, Parameter(name="--json", help="Print one JSON object.")] = False,
    log_format: LogFormat = "text",
    loading: Loading = None,
) -> None:
    """Measure perplexity on a text, and the divergence from another pack or from the default cache.

    Parameters
    ----------
    text
        A UTF-8 text file. Use another than the pack was calibrated on.
    against
        The reference: a pack, or a model as int8, with the default cache.
        Default: the same pack, if a cache option is given.
    tokens
        How much of the text to read.
    window
        The text is read as separate sequences of this many tokens, or of the context if that is less.
    """
    from npu_forward.runtime.engine import Engine
    from npu_forward.runtime.evaluation import evaluate, windows_of

    try:
        content = text.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{text} is not UTF-8 text ({error.reason} at byte {error.start})") from None
    options = given(loading) | {"speculate": "off", "draft": None}
    for name in _UNMEASURABLE:
        if options.get(name):
            raise InputError(f"eval cannot measure {name}: it scores every position of a prompt, as if read in order")
    reference_options = {name: value for name, value in options.items() if name not in _CACHE_SETTINGS}
    reference_options["weights"] = "int8"
    with ExitStack() as engines:
        engine = engines.enter_context(Engine.load(model, **options))
        window = min(window, engine.batcher.forward.context)
        reference = None
        if against or _changes_cache(options):
            reference = engines.enter_context(Engine.load(against or engine.pack.folder, **reference_options))
            window = min(window, reference.batcher.forward.context)
        result = evaluate(engine, windows_of(engine, content, window, tokens), reference)
    values = {name: value for name, value in asdict(result).items() if value is not None}
    print(json.dumps(values) if as_json else "\n".join(_LINES[name].format(value) for name, value in values.items()))
