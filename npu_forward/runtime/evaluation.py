"""How well a model predicts a text, and how far its predictions are from another's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.progress import track
from npu_forward.runtime.engine import Engine
from npu_forward.runtime.sampling import log_total
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.tokenizer import Tokenizer

Logits = NDArray[np.float32]
_CHARACTERS_PER_TOKEN = 64  # more than any text has, so that a huge file is not tokenised whole


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    return logits.astype(np.float64) - log_total(logits)


def divergence(reference: Logits, logits: Logits) -> float:
    """KL(reference || logits) at one position, in nats."""
    expected = _log_softmax(reference)
    return float(np.sum(np.exp(expected) * (expected - _log_softmax(logits)), dtype=np.float64))


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # that were predicted
    perplexity: float
    reference_perplexity: float | None = None
    mean_kl: float | None = None
    p99_kl: float | None = None
    same_top_token: float | None = None  # the share of positions


def windows_of(engine: Engine, text: str, window: int, most_tokens: int) -> list[list[int]]:
    """The start of a text as consecutive sequences, each of which opens with the start token if the model has one."""
    tokenizer = Tokenizer(TextAssets.of(engine.pack))  # the engine's own refuses text that is longer than its context
    opening = tokenizer.encode("")[:1]
    ids = tokenizer.encode_bare(text[: most_tokens * _CHARACTERS_PER_TOKEN])[:most_tokens]
    step = window - len(opening)
    windows = [opening + ids[first : first + step] for first in range(0, len(ids), step)]
    windows = [each for each in windows if len(each) > 1]  # a lone token predicts nothing
    if not windows:
        raise InputError("the text is too short to evaluate: it needs at least two tokens")
    return windows


def _rows(engine: Engine, ids: Sequence[int]) -> Iterator[Logits]:
    return (row for part in engine.logits_by_pass(ids) for row in part)


def _have_same_vocabulary(one: Engine, other: Engine) -> bool:
    have_same_size = one.batcher.forward.vocabulary == other.batcher.forward.vocabulary
    return have_same_size and one.tokenizer.vocabulary() == other.tokenizer.vocabulary()


def _perplexity(logprobs: Sequence[float]) -> float:
    return float(np.exp(-np.mean(logprobs)))


def evaluate(engine: Engine, windows: Sequence[Sequence[int]], reference: Engine | None = None) -> Evaluation:
    if reference and not _have_same_vocabulary(engine, reference):
        raise InputError("the two models have different vocabularies, so their predictions cannot be compared")
    logprobs, reference_logprobs, divergences, agreements = [], [], [], []
    for ids in track(windows, "evaluating"):
        inputs, targets = ids[:-1], ids[1:]
        reference_rows: Iterable[Logits | None] = _rows(reference, inputs) if reference else [None] * len(inputs)
        for target, row, reference_row in zip(targets, _rows(engine, inputs), reference_rows, strict=True):
            logprobs.append(_log_softmax(row)[target])
            if reference_row is not None:
                reference_logprobs.append(_log_softmax(reference_row)[target])
                divergences.append(divergence(reference_row, row))
                agreements.append(row.argmax() == reference_row.argmax())
    if not reference:
        return Evaluation(len(logprobs), _perplexity(logprobs))
    return Evaluation(
        tokens=len(logprobs),
        perplexity=_perplexity(logprobs),
        reference_perplexity=_perplexity(reference_logprobs),
        mean_kl=float(np.mean(divergences)),
        p99_kl=float(np.quantile(divergences, 0.99)),
        same_top_token=float(np.mean(agreements)),
    )
