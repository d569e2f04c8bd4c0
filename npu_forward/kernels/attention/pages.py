"""How the cache and a pass's attention lie in memory.

A page holds `BLOCK` slots of one layer. For each KV head, with D the head size padded to `CHANNELS`:

    keys          int16 (D / 2, BLOCK, 2)   transposed, so that a vector holds one channel pair of 16 keys
    key scales    float32 (BLOCK,)
    values        int16 (D / CHANNELS, BLOCK / 2, CHANNELS, 2)   two slots side by side
    value scales  float32 (BLOCK,)
"""

from typing import NamedTuple

import numpy as np

from npu_forward.kernels.buffers import round_up
from npu_forward.kernels.compiler import Pointer, compiled
from npu_forward.kernels.vector.memory import pointer_to

BLOCK = 32
CHANNELS = 32
SEGMENT = 256  # slots under one softmax. Segments start at slot 0 and are merged in order, for any chunking.

# Columns of `Rows.spans`. A span is one sequence's consecutive rows in a pass.
# TABLE is the address of its int32 (blocks, layers) page numbers. Its last WANTED rows go on to the logits.
# KEYS is 0 for causal attention; otherwise every row sees that many slots.
FIRST_ROW, ROWS, FIRST_SLOT, TABLE, WANTED, KEYS = range(6)
SPAN = 6


class HeadShape(NamedTuple):
    kv_heads: int
    group: int  # query heads per KV head
    size: int
    padded_size: int
    half_bytes: int  # of one head's keys with their scales, and equally of its values

    @classmethod
    def of(cls, heads: int, kv_heads: int, size: int) -> "HeadShape":
        padded_size = round_up(size, CHANNELS)
        return cls(kv_heads, heads // kv_heads, size, padded_size, BLOCK * (2 * padded_size + 4))

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * 2 * self.half_bytes


class Rows(NamedTuple):
    """The rows of a pass."""

    spans: Pointer  # int64 (spans, SPAN)
    span_of: Pointer  # int64 (rows,)
    queries: Pointer  # int16 (kv_heads, capacity, padded_size), at index row * group + head within the group
    query_scales: Pointer  # float32 (kv_heads, capacity)
    capacity: int


class Layer(NamedTuple):
    shape: HeadShape
    rows: Rows
    pool: Pointer  # uint8 (pages, page bytes)
    column: int  # this layer's, in the block tables
    layers: int
    logit_scale: float  # on q . k, times log2(e): logits are kept in base 2


@compiled
def keys_of(layer: Layer, span: Pointer, block: int, kv_head: int) -> Pointer:
    page = pointer_to(np.int32, span[TABLE])[block * layer.layers + layer.column]
    shape = layer.shape
    return pointer_to(np.int16, layer.pool + (page * shape.kv_heads + kv_head) * 2 * shape.half_bytes)


@compiled
def values_after(keys: Pointer, shape: HeadShape) -> Pointer:
    return keys + shape.half_bytes // 2


@compiled
def scales_after(codes: Pointer, shape: HeadShape) -> Pointer:
    return pointer_to(np.float32, codes + BLOCK * shape.padded_size)
