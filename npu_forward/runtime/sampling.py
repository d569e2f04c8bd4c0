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
# A search of the vocabulary first looks at each stretch of this many tokens as a whole, which is much faster.
_STRETCH = 256
_LIKELY = 1e-3  # of the best token's weight; top-p seldom reaches below it


class Logprobs(NamedTuple):
    """Under the model's own distribution: before penalties, bias, grammar and temperature."""

    chosen: float
    top: list[tuple[int, float]]  # likeliest first


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on these three alone."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53  # a float holds 53 of the 64 bits


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """Indices of the `count` largest values, ascending. Ties go to the lower index."""
    if count >= len(values):
        return np.arange(len(values))
    # If `count` stretches peak at some height or above, nothing below that height can be among the largest.
    peaks = np.maximum.reduceat(values, _stretches(values))
    floor = np.partition(peaks, -count)[-count] if count <= len(peaks) else -np.inf
    candidates = np.flatnonzero(values >= floor)
    kept = values[candidates]
    least = np.partition(kept, -count)[-count]
    return candidates[_down_to(kept, least, count)]


def _stretches(values: Floats) -> NDArray[np.intp]:
    """Where each one starts."""
    return np.arange(0, len(values), _STRETCH)


def _down_to(values: Floats, least: np.float32, count: int) -> NDArray[np.intp]:
    """Indices of the `count` largest values, of which the smallest is `least`. Ties go to the lower index."""
    kept = np.flatnonzero(values >= least)
    surplus = len(kept) - count
    if surplus:
        ties = np.flatnonzero(values[kept] == least)
        kept = np.delete(kept, ties[-surplus:])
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
    ranked = [(index, float(logits[index]) - normaliser) for index in ids]
    ranked.sort(key=lambda pair: -pair[1])
    return Logprobs(float(logits[token]) - normaliser, ranked)


def _nucleus(weights: Floats, top_p: float) -> NDArray[np.intp]:
    """Indices of the fewest weights that make up `top_p` of the total. The largest weight is 1."""
    total = float(weights.sum())
    # Sorting is slow, so only the weights above a floor are sorted. The first floor is nearly always low enough.
    # The second always is: all the weights below it add up to less than top-p leaves out.
    safe_floor = min((1 - top_p) * total / len(weights), 1)
    for floor in (_LIKELY, safe_floor):
        candidates = np.flatnonzero(weights >= floor)
        values = weights[candidates]
        if values.sum(dtype=np.float64) > top_p * total:
            break
    falling = np.sort(values)[::-1]
    last = int(np.cumsum(falling, dtype=np.float64).searchsorted(top_p * total))
    count = min(last + 1, len(falling))
    return candidates[_down_to(values, falling[count - 1], count)]


def _pick(weights: NDArray[np.floating], share: float) -> tuple[int, float]:
    """With the weights laid end to end: which one lies at `share` of the way, and at what share of its own length."""
    ends = np.cumsum(weights, dtype=np.float64)
    target = min(share * ends[-1], np.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(target, side="right"))
    return index, max(1 - (ends[index] - target) / weights[index], 0)


def draw(logits: Floats, options: GenerationOptions, share: float) -> int:
    """Temperature, top-k, top-p and min-p in that order, then the token at `share` of what is left, by id."""
    ids = largest(logits, options.top_k) if options.top_k else None  # None stands for every token
    kept = logits if ids is None else logits[ids]
    weights = kept - kept.max()
    temperature = min(max(options.temperature, 1e-30), 1e30)  # so that it is neither 0 nor infinite as a float32
    with np.errstate(over="ignore"):
        weights /= np.float32(temperature)
    np.exp(weights, out=weights)
    if options.top_p < 1:
        nucleus = _nucleus(weights, options.top_p)
        ids = nucleus if ids is None else ids[nucleus]
        weights = weights[nucleus]
    if options.min_p:
        weights *= weights >= options.min_p  # zeroes the others; assigning through a mask is slower
    stretch_weights = np.add.reduceat(weights, _stretches(weights))
    stretch, share_of_stretch = _pick(stretch_weights, share)
    first = stretch * _STRETCH
    offset, _ = _pick(weights[first : first + _STRETCH], share_of_stretch)
    index = first + offset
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
