"""The step between the fused Q/K/V launch and attention: head norms, rotary positions, then the cache."""

import math
from typing import NamedTuple

from npu_forward.kernels.attention.pages import Layer
from npu_forward.kernels.attention.store import put_key_value, put_query
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.steps.decoder import Norm, rms_norm
from npu_forward.kernels.steps.projection import Output, read_output
from npu_forward.kernels.vector.memory import load, load_first, store, store_first
from npu_forward.kernels.vector.types import LANES


class Rotary(NamedTuple):
    """Channel i turns with channel i + pairs. Channels from 2 * pairs on stay as they are."""

    turns: Pointer  # float32 (rows, 2, pairs): cosines, then sines
    pairs: int


@compiled
def compute_turns(
    row: int, _scratch: Pointer, positions: Pointer, frequencies: Pointer, magnitude: float, rotary: Rotary
) -> None:
    """The cosines and sines of a row's position, which all its heads and layers share."""
    turns = rotary.turns + row * 2 * rotary.pairs
    for pair in range(rotary.pairs):
        angle = positions[row] * frequencies[pair]  # float64
        turns[pair] = math.cos(angle) * magnitude
        turns[rotary.pairs + pair] = math.sin(angle) * magnitude


@compiled
def _turn(head: Pointer, row: int, rotary: Rotary) -> None:
    turns = rotary.turns + row * 2 * rotary.pairs
    for at in range(0, rotary.pairs, LANES):
        remaining = rotary.pairs - at
        cosine, sine = load_first(turns + at, remaining), load_first(turns + rotary.pairs + at, remaining)
        low, high = load_first(head + at, remaining), load_first(head + rotary.pairs + at, remaining)
        store_first(head + at, low * cosine - high * sine, remaining)
        store_first(head + rotary.pairs + at, high * cosine + low * sine, remaining)


@compiled
def _norm_head(head: Pointer, norm: Norm, spare: Pointer) -> None:
    """Heads lie side by side with no padding, which `rms_norm` needs, so the head is normed in a copy."""
    for at in range(0, norm.width, LANES):
        store(spare + at, load_first(head + at, norm.width - at))
    rms_norm(spare, spare, norm, norm.width)
    for at in range(0, norm.width, LANES):
        store_first(head + at, load(spare + at), norm.width - at)


@compiled
def place_row(
    row: int, scratch: Pointer, qkv: Output, query_norm: Norm, key_norm: Norm, rotary: Rotary, layer: Layer
) -> None:
    """The launch's columns are the query heads, the key heads and the value heads, without gaps."""
    for at in range(0, qkv.width, LANES):
        store(scratch + at, read_output(qkv, row, at))
    shape, spare = layer.shape, scratch + qkv.width
    heads = shape.kv_heads * shape.group
    for head in range(heads + shape.kv_heads):
        if query_norm.width:  # a model norms both its queries and its keys, or neither
            _norm_head(scratch + head * shape.size, query_norm if head < heads else key_norm, spare)
        _turn(scratch + head * shape.size, row, rotary)
    for head in range(heads):
        put_query(layer, row, head, scratch + head * shape.size)
    for kv_head in range(shape.kv_heads):
        key = scratch + (heads + kv_head) * shape.size
        value = key + shape.kv_heads * shape.size
        put_key_value(layer, row, kv_head, key, value, spare)
