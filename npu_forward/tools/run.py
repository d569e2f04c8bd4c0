"""npu-run: one prompt in, its answer out."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Group, Parameter

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.runtime.options import GenerationOptions
from npu_forward.tools.command import Loading, LogFormat, ModelName, given, new_app, run_app
from npu_forward.tools.imports import lasting_imports
from npu_forward.tools.prompt_input import read_prompt, read_schema

if TYPE_CHECKING:
    from npu_forward.runtime.engine import Engine
    from npu_forward.runtime.generation.keywords import GivenPrompt

app = new_app("npu-run", "Answer one prompt with a local model.")
type _Shown = Literal["text", "ids"]
_FIELDS: dict[str, Any] = GenerationOptions.model_fields


class GenerationFlags(GenerationOptions):
    max_tokens: Annotated[int | None, Parameter(alias="-n")] = _FIELDS["max_tokens"]
    ignore_eos: Annotated[bool, Parameter(name="--no-eos")] = _FIELDS["ignore_eos"]
    logit_bias: Annotated[Any, Parameter(show=False, parse=False)] = {}  # noqa: RUF012
    stop_token_ids: Annotated[Any, Parameter(show=False, parse=False)] = []  # noqa: RUF012
    stop: Annotated[Any, Parameter(show=False, parse=False)] = None  # cyclopts would read "[1]" here as JSON


@app.default
def run(
    prompt: str | None = None,
    /,
    *,
    model: ModelName,
    raw: bool = False,
    system: str | None = None,
    ids: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    stop: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None,
    schema: Path | None = None,
    per_row: bool = False,
    logits_out: Path | None = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    log_format: LogFormat = "text",
    generation: Annotated[GenerationFlags | None, Parameter(name="*", group=Group("Generating"))] = None,
    loading: Loading = None,
) -> None:
    """
    Parameters
    ----------
    prompt
        One user turn. Text on standard input goes before it.
    raw
        Use no chat template.
    system
        A system message.
    ids
        Token ids such as "1 2 3", used as given. The answer is one id per line.
    stop
        End the answer before this text. May be given several times.
    schema
        A file with a JSON schema, which the answer must fit.
    per_row
        Generate nothing; print the likeliest token at every prompt position.
    logits_out
        Save the float32 logits of every prompt position to this .npy file.
    as_json
        Print one JSON object.
    """
    if schema and (raw or ids is not None):
        raise InputError("--schema needs the chat template, so it cannot go with --raw or --ids")
    options = given(generation) | {"stop": stop, "schema": read_schema(schema) if schema else None}
    request = read_prompt(prompt, raw, system, ids)
    started = time.perf_counter()
    with lasting_imports():
        from npu_forward.runtime.engine import Engine

    with Engine.load(model, **given(loading)) as engine:
        load_ms = (time.perf_counter() - started) * 1e3
        result: dict[str, Any] = {}
        if per_row or logits_out:
            result = _read_logits(engine, engine.encode(request), logits_out)
        if not per_row:
            shown: _Shown = "ids" if ids else "text"
            result = _generate(engine, request, options, None if as_json else shown)
        if as_json:
            launcher = engine.runner.lease.describe()
            result["timings"] = {"load_ms": load_ms, **result["timings"]}
            print(json.dumps(result | {key: launcher[key] for key in ("backend", "launches")}))
        elif per_row:
            print(*result["ids"], sep="\n")


def _read_logits(engine: "Engine", ids: list[int], path: Path | None) -> dict[str, Any]:
    import numpy as np

    started = time.perf_counter()
    if path:
        logits = engine.logits(ids)
        with path.open("wb") as file:
            np.save(file, logits)
    parts = [logits] if path else engine.logits_by_pass(ids)
    likeliest = [token for part in parts for token in part.argmax(axis=1).tolist()]
    timings = {"prompt_ms": (time.perf_counter() - started) * 1e3, "predicted_ms": 0}
    return {"text": "", "ids": likeliest, "prompt_tokens": len(ids), "finish_reason": "length", "timings": timings}


def _generate(engine: "Engine", prompt: "GivenPrompt", options: dict[str, Any], shown: _Shown | None) -> dict[str, Any]:
    """Streams what is `shown` of the answer. Reasoning goes to stderr."""
    from npu_forward.runtime.generation.events import text_of

    generation, events = engine.prepare([prompt], **options), []
    [answer], printed, is_reasoning = generation.answers, 0, False
    for batch in engine.follow(generation):
        events += batch
        if shown == "ids":
            print("".join(f"{token.id}\n" for token in answer.tokens[printed:]), end="", flush=True)
            printed = len(answer.tokens)
        elif shown == "text":
            if reasoning := text_of(batch, "reasoning"):
                is_reasoning = True
                print(reasoning, end="", file=sys.stderr, flush=True)
            if is_reasoning and (text_of(batch) or generation.is_finished):
                is_reasoning = False
                print("\n", file=sys.stderr, flush=True)
            print(text_of(batch), end="", flush=True)
    if shown == "text":
        print(flush=True)
    [done] = engine.completions(generation, events)
    prompt_ms, predicted_ms = done.timings["prompt_ms"], done.timings["predicted_ms"]
    speed = f", {(len(done.ids) - 1) / predicted_ms * 1e3:.1f} tokens/s" if len(done.ids) > 1 else ""
    logger().info(
        f"prompt: {done.prompt_tokens} tokens in {prompt_ms:.0f} ms;"
        f" answer: {len(done.ids)} tokens in {predicted_ms:.0f} ms{speed} ({done.finish_reason})"
    )
    result = {key: getattr(done, key) for key in ("text", "ids", "prompt_tokens", "finish_reason", "timings")}
    return result | {"reasoning": done.reasoning} if done.reasoning else result


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
