"""Softmax within a segment, and the running state that joins segments.

A state is a query's weighted sum of values (padded size), then its largest logit and its denominator.
"""

import numpy as np

from npu_forward.kernels.attention.pages import SEGMENT
from npu_forward.kernels.attention.store import VALUE_PEAK
from npu_forward.kernels.compiler import Pointer, compiled
from npu_forward.kernels.vector.lanes import (
    convert,
    exp2,
    full,
    keep_between,
    lane_max,
    lane_sum,
    maximum,
    multiply_add,
    round_to,
)
from npu_forward.kernels.vector.memory import load, pointer_to, store
from npu_forward.kernels.vector.types import LANES

NO_LOGIT = -1e30  # finite, so that the difference of two is 0
_WEIGHT_PEAK = 32_760
_WEIGHT_TOTAL = 2**31 // VALUE_PEAK - SEGMENT  # leaves room for every weight to round up


@compiled
def scale_logits(logits: Pointer, key_scales: Pointer, query_scale: float, first: int, end: int) -> float:
    """Turn one query's int32 products with slots `first` to `end - 1` into floats; return the largest."""
    peaks = full(NO_LOGIT)
    for at in range(first & -LANES, end, LANES):
        scaled = convert(np.float32, load(pointer_to(np.int32, logits) + at)) * load(key_scales + at) * query_scale
        if at < first or at + LANES > end:
            scaled = keep_between(scaled, first - at, end - at, NO_LOGIT)
        store(logits + at, scaled)
        peaks = maximum(peaks, scaled)
    peak: float = lane_max(peaks)
    return peak


@compiled
def exponentiate(logits: Pointer, value_scales: Pointer, peak: float, first: int, end: int) -> tuple[float, float]:
    """Turn logits into weights on the values' codes. Returns the denominator, and a unit for `round_weights`."""
    denominator, total, largest = full(0.0), full(0.0), full(1e-30)
    for at in range(first & -LANES, end, LANES):
        powers = exp2(load(logits + at) - peak)
        weights = powers * load(value_scales + at)
        if at < first or at + LANES > end:
            powers = keep_between(powers, first - at, end - at, 0.0)
            weights = keep_between(weights, first - at, end - at, 0.0)
        store(logits + at, weights)
        denominator += powers
        total += weights
        largest = maximum(largest, weights)
    unit = max(lane_max(largest) * np.float32(1 / _WEIGHT_PEAK), lane_sum(total) * np.float32(1 / _WEIGHT_TOTAL))
    return lane_sum(denominator), unit


@compiled
def round_weights(weights: Pointer, unit: float, first: int, end: int, codes: Pointer) -> None:
    """A whole segment of int16 weights, zero for the slots that the query does not see."""
    if end - first < SEGMENT:
        for at in range(0, SEGMENT, LANES):
            store(codes + at, round_to(np.int16, full(0.0)))
    inverse = np.float32(1) / unit
    for at in range(first & -LANES, end if first < end else 0, LANES):
        store(codes + at, round_to(np.int16, load(weights + at) * inverse))


@compiled
def clear(state: Pointer, size: int) -> None:
    for at in range(0, size, LANES):
        store(state + at, full(0.0))
    state[size], state[size + 1] = NO_LOGIT, 0


@compiled
def merge(state: Pointer, other: Pointer, size: int) -> None:
    """Fold a later state into `state`. A cleared state on either side leaves the other's bits as they are."""
    if other[size + 1] == 0:
        return
    if state[size + 1] == 0:
        for at in range(0, size + LANES, LANES):
            store(state + at, load(other + at))
        return
    peak = max(state[size], other[size])
    old, new = exp2(full(state[size] - peak)), exp2(full(other[size] - peak))
    state[size] = peak
    state[size + 1] = lane_max(multiply_add(old, state[size + 1], new * other[size + 1]))
    for at in range(0, size, LANES):
        store(state + at, multiply_add(load(state + at), old, load(other + at) * new))
