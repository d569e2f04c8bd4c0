"""Chooses tokens. A draw depends only on the logits, the seed, the choice index and the position."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.runtime.options import GenerationOptions

Floats = NDArray[np.float32]
_STRETCH = 256  # tokens that are summed up together before a search looks inside


class Logprobs(NamedTuple):
    """Under the model's own distribution: before penalties, bias, grammar and temperature."""

    chosen: float
    top: list[tuple[int, float]]  # likeliest first


def uniform(seed: int, choice: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """Indices of the `count` largest values, ascending. Ties go to the lower index."""
    if count >= len(values):
        return np.arange(len(values))
    # At least `count` values reach the count-th highest of the stretches' peaks, and usually few more do.
    peaks = np.maximum.reduceat(values, _stretches(values))
    candidates = np.flatnonzero(values >= (np.partition(peaks, -count)[-count] if count <= len(peaks) else -np.inf))
    kept = values[candidates]
    return candidates[_down_to(kept, np.partition(kept, -count)[-count], count)]


def _stretches(values: Floats) -> NDArray[np.intp]:
    return np.arange(0, len(values), _STRETCH)


def _down_to(values: Floats, least: np.float32, count: int) -> NDArray[np.intp]:
    kept = np.flatnonzero(values >= least)
    if surplus := len(kept) - count:
        kept = np.delete(kept, np.flatnonzero(values[kept] == least)[-surplus:])
    return kept


def log_total(logits: Floats) -> float:
    """The logarithm of softmax's denominator. A token's log-probability is its logit less this."""
    peak = logits.max()
    if peak == -np.inf:
        return -np.inf
    if not np.isfinite(peak):
        raise ModelError("the logits are not finite; check the pack with `npu-kit verify`")
    shifted = logits - peak
    return float(peak) + float(np.log(np.exp(shifted, out=shifted).sum()))


def logprobs_of(logits: Floats, token: int, top: int) -> Logprobs:
    normaliser = log_total(logits)
    ids = largest(logits, top).tolist() if top else []
    ranked = sorted(((index, float(logits[index]) - normaliser) for index in ids), key=lambda pair: -pair[1])
    return Logprobs(float(logits[token]) - normaliser, ranked)


def _nucleus(weights: Floats, top_p: float) -> NDArray[np.intp]:
    total = float(weights.sum())
    # Only weights above a floor are sorted. Those below the last one cannot add up to what top-p leaves out.
    for floor in (1e-3, min((1 - top_p) * total / len(weights), 1)):
        candidates = np.flatnonzero(weights >= floor)
        values = weights[candidates]
        if values.sum(dtype=np.float64) > top_p * total:
            break
    falling = np.sort(values)[::-1]
    count = min(int(np.cumsum(falling, dtype=np.float64).searchsorted(top_p * total)) + 1, len(falling))
    return candidates[_down_to(values, falling[count - 1], count)]


def _pick(weights: NDArray[np.floating], share: float) -> tuple[int, float]:
    """The weight that covers `share` of the total, and how far into that weight it lies."""
    ends = np.cumsum(weights, dtype=np.float64)
    target = min(share * ends[-1], np.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(target, side="right"))
    return index, max(1 - (ends[index] - target) / weights[index], 0)


def draw(logits: Floats, options: GenerationOptions, share: float) -> int:
    """Temperature, top-k, top-p and min-p in that order, then the token at `share` of what is left, by id."""
    ids = largest(logits, options.top_k) if options.top_k else None
    kept = logits if ids is None else logits[ids]
    weights = kept - kept.max()
    with np.errstate(over="ignore"):
        weights /= np.float32(min(max(options.temperature, 1e-30), 1e30))
    np.exp(weights, out=weights)
    if options.top_p < 1:
        nucleus = _nucleus(weights, options.top_p)
        ids, weights = nucleus if ids is None else ids[nucleus], weights[nucleus]
    if options.min_p:
        weights *= weights >= options.min_p
    stretch, share = _pick(np.add.reduceat(weights, _stretches(weights)), share)
    index = stretch * _STRETCH + _pick(weights[stretch * _STRETCH :][:_STRETCH], share)[0]
    return index if ids is None else int(ids[index])


class Sampler:
    """One answer's sampler. Tell it of each token that joins the answer."""

    def __init__(self, options: GenerationOptions, prompt: Sequence[int], choice: int = 0) -> None:
        self._options, self._choice = options, choice
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._seen = set(prompt) if options.repetition_penalty != 1 else set()
        self._answered: Counter[int] = Counter()
        self._biased = np.fromiter(options.logit_bias, np.intp)
        self._biases = np.fromiter(options.logit_bias.values(), np.float32)

    def accept(self, token: int) -> None:
        self._seen.add(token)
        self._answered[token] += 1

    def adjust(self, logits: Floats) -> None:
        """Apply the penalties and the bias in place."""
        options = self._options
        if options.repetition_penalty != 1:
            ids = np.fromiter(self._seen, np.intp)
            seen = logits[ids]
            logits[ids] = np.where(seen > 0, seen / options.repetition_penalty, seen * options.repetition_penalty)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(self._answered.values(), np.float32)
            logits[list(self._answered)] -= options.presence_penalty + options.frequency_penalty * counts
        if options.logit_bias:
            logits[self._biased] += self._biases

    def choose(self, logits: Floats, position: int) -> int:
        best = int(logits.argmax())  # the lowest id among equals, or the first NaN
        if not np.isfinite(logits[best]):
            raise ModelError("the logits are not finite; check the penalties, and the pack with `npu-kit verify`")
        if not self._options.temperature:
            return best
        return draw(logits, self._options, uniform(self._seed, self._choice, position))
