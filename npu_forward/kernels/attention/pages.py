"""How the cache and a pass's attention lie in memory.

A page holds `BLOCK` slots of one layer, one KV head after another. With D the head size padded to `CHANNELS`,
a head's block at 16 bits is:

    key scales    float32 (BLOCK,)
    value scales  float32 (BLOCK,)
    keys          int16 (D / CHANNELS, CHANNELS / 2, BLOCK, 2)   transposed: a row is one channel pair of every key
    values        int16 (D / CHANNELS, BLOCK / 2, CHANNELS, 2)   a row is two slots side by side

Keys and values thus both come in squares of `PAIRS` rows with `ROW` codes each, and one routine multiplies either.
"""

from typing import NamedTuple

import numpy as np

from npu_forward.kernels.program.buffers import round_up
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.memory import address_of, pointer_to

BLOCK = 32  # slots in a page
# A thread's scratch has room for the work of `MAX_GROUP` queries of `MAX_HEAD_SIZE` channels.
MAX_HEAD_SIZE = 512
MAX_GROUP = 128
CHANNELS = 32  # of a head, in one square
PAIRS = 16  # rows of a square
ROW = 64  # codes in a row of a square
SQUARE = PAIRS * ROW
SCALE_BYTES = 2 * BLOCK * 4  # a float32 for each key and each value
KEY_SIDE, VALUE_SIDE = range(2)
SEGMENT = 256  # slots under one softmax. Segments start at slot 0 and are merged in order, for any chunking.
SEGMENT_BLOCKS = SEGMENT // BLOCK

# Columns of `Rows.spans`, as `steps.Span` describes them. The tables and MASS are addresses.
FIRST_ROW, ROWS, FIRST_SLOT, TABLE, WANTED, KEYS, SEALED_TABLE, SPARSE_END, SCORED, MASS, MASS_SLOTS = range(11)
SPAN = 11


class HeadShape(NamedTuple):
    kv_heads: int
    group: int  # query heads per KV head
    size: int
    padded_size: int
    head_bytes: int  # of one head's block at 16 bits

    @classmethod
    def of(cls, heads: int, kv_heads: int, size: int) -> "HeadShape":
        padded_size = round_up(size, CHANNELS)
        side_bytes = BLOCK * padded_size * 2  # of the keys or the values, as int16
        return cls(kv_heads, heads // kv_heads, size, padded_size, head_bytes=SCALE_BYTES + 2 * side_bytes)

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * self.head_bytes


class Rows(NamedTuple):
    """The rows of a pass."""

    spans: Pointer  # int64 (spans, SPAN)
    span_of: Pointer  # int64 (rows,)
    queries: Pointer  # int16 (kv_heads, capacity, padded_size), at index row * group + head within the group
    query_scales: Pointer  # float32 (kv_heads, capacity)
    capacity: int  # queries of one KV head


class Layer(NamedTuple):
    """One layer's view of the pass and of the cache."""

    shape: HeadShape
    rows: Rows
    pool: Pointer  # uint8 (pages, page bytes), at 16 bits
    column: int  # of the block tables, which have one for each layer
    layers: int
    logit_scale: float  # on q . k, times log2(e): logits are kept in base 2


@compiled
def span_of(layer: Layer, row: int) -> Pointer:
    return layer.rows.spans + layer.rows.span_of[row] * SPAN


@compiled
def slot_of(span: Pointer, row: int) -> int:
    slot: int = span[FIRST_SLOT] + row - span[FIRST_ROW]
    return slot


@compiled
def query_index(layer: Layer, kv_head: int, row: int, member: int) -> int:
    """Where a query lies in `Rows.queries`. `member` is its head's position in the KV head's group."""
    return kv_head * layer.rows.capacity + row * layer.shape.group + member


@compiled
def head_index(layer: Layer, table: int, block: int, kv_head: int) -> int:
    """The position of a head's block in its pool, counted in heads' blocks. `table` is a block table's address."""
    page: int = pointer_to(np.int32, table)[block * layer.layers + layer.column]
    return page * layer.shape.kv_heads + kv_head


@compiled
def plain_block(layer: Layer, span: Pointer, block: int, kv_head: int) -> int:
    """The address of a head's block at 16 bits."""
    address: int = address_of(layer.pool) + head_index(layer, span[TABLE], block, kv_head) * layer.shape.head_bytes
    return address


@compiled
def scales_of(block: int, side: int) -> Pointer:
    """The key or value scales of the block at this address, which may be sealed."""
    return pointer_to(np.float32, block) + side * BLOCK


@compiled
def codes_of(block: int, side: int, shape: HeadShape) -> Pointer:
    """The key or value codes of the 16-bit block at this address."""
    return pointer_to(np.int16, block + SCALE_BYTES) + side * BLOCK * shape.padded_size
