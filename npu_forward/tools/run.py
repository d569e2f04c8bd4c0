"""npu-run: one prompt in, its answer out."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.runtime.options import GenerationOptions
from npu_forward.tools.command import Loading, LogFormat, ModelName, given, new_app, run_app

if TYPE_CHECKING:
    from npu_forward.runtime.engine import Engine, Prompt

app = new_app("npu-run", "Answer one prompt with a local model.")
_FIELDS: dict[str, Any] = GenerationOptions.model_fields


class GenerationFlags(GenerationOptions):
    max_tokens: Annotated[int | None, Parameter(alias="-n")] = _FIELDS["max_tokens"]
    ignore_eos: Annotated[bool, Parameter(name="--no-eos")] = _FIELDS["ignore_eos"]
    logit_bias: Annotated[Any, Parameter(show=False, parse=False)] = {}  # noqa: RUF012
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
        One user turn. Default: standard input.
    raw
        Use no chat template.
    system
        A system message.
    ids
        Token ids such as "1 2 3", used as given. The answer is one id per line.
    stop
        End the answer before this text. May be given several times.
    per_row
        Generate nothing; print the likeliest token at every prompt position.
    logits_out
        Save the float32 logits of every prompt position to this .npy file.
    as_json
        Print one JSON object.
    """
    request = _read_prompt(prompt, raw, system, ids)
    started = time.perf_counter()
    from npu_forward.runtime.engine import Engine

    with Engine.load(model, **given(loading)) as engine:
        load_ms = (time.perf_counter() - started) * 1e3
        result: dict[str, Any] = {}
        if per_row or logits_out:
            result = _read_logits(engine, engine.encode(request), logits_out)
        if not per_row:
            result = _generate(
                engine, request, given(generation) | {"stop": stop}, "" if as_json else "ids" if ids else "text"
            )
        if as_json:
            launcher = engine.batcher.forward.launcher.describe()
            result["timings"] = {"load_ms": load_ms, **result["timings"]}
            print(json.dumps(result | {key: launcher[key] for key in ("backend", "launches")}))
        elif per_row:
            print(*result["ids"], sep="\n")


def _read_prompt(prompt: str | None, raw: bool, system: str | None, ids: str | None) -> "Prompt":
    if system is not None and (raw or ids is not None):
        raise InputError("--system needs the chat template, so it cannot go with --raw or --ids")
    if ids is not None:
        if prompt is not None:
            raise InputError("give a prompt or --ids, not both")
        try:
            return [int(word) for word in ids.replace(",", " ").split()]
        except ValueError as error:
            raise InputError(f'--ids takes whole numbers, as in "1 2 3" ({error})') from None
    if prompt is None:
        if sys.stdin.isatty():
            raise InputError("give a prompt as an argument or on standard input")
        try:
            with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
                prompt = stdin.read()
        except UnicodeDecodeError as error:
            raise InputError(f"standard input is not UTF-8 text ({error})") from None
        prompt = prompt if raw else prompt.rstrip("\n")
    if not (prompt if raw else prompt.strip()):
        raise InputError("the prompt is empty")
    if raw:
        return prompt
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, {"role": "user", "content": prompt}]


def _read_logits(engine: "Engine", ids: list[int], path: Path | None) -> dict[str, Any]:
    import numpy as np

    from npu_forward.runtime.loading import prompt_logits

    started = time.perf_counter()
    if path:
        logits = engine.logits(ids)
        with path.open("wb") as file:
            np.save(file, logits)
    parts = [logits] if path else prompt_logits(engine.batcher, ids)
    likeliest = [token for part in parts for token in part.argmax(axis=1).tolist()]
    timings = {"prompt_ms": (time.perf_counter() - started) * 1e3, "predicted_ms": 0}
    return {"text": "", "ids": likeliest, "prompt_tokens": len(ids), "finish_reason": "length", "timings": timings}


def _generate(engine: "Engine", prompt: "Prompt", options: dict[str, Any], shown: str) -> dict[str, Any]:
    """Streams the answer's `shown`, which is "text", "ids" or nothing."""
    [answer] = engine.submit([prompt], **options)
    printed = 0
    for piece in engine.follow([answer]):
        if shown == "ids":
            piece, printed = "".join(f"{token}\n" for token in answer.ids[printed:]), len(answer.ids)
        if shown:
            print(piece, end="", flush=True)
    if shown == "text":
        print(flush=True)
    done = answer.completion()
    prompt_ms, predicted_ms = done.timings["prompt_ms"], done.timings["predicted_ms"]
    speed = f", {(len(done.ids) - 1) / predicted_ms * 1e3:.1f} tokens/s" if len(done.ids) > 1 else ""
    logger().info(
        f"prompt: {done.prompt_tokens} tokens in {prompt_ms:.0f} ms;"
        f" answer: {len(done.ids)} tokens in {predicted_ms:.0f} ms{speed} ({done.finish_reason})"
    )
    return {key: getattr(done, key) for key in ("text", "ids", "prompt_tokens", "finish_reason", "timings")}


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
