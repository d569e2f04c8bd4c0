"""A task's queries and blocks, and their integer products: a tile of queries against one segment at a time."""

from typing import Any, NamedTuple

import numpy as np

from npu_forward.kernels.attention.pages import (
    BLOCK,
    CHANNELS,
    KEY_SIDE,
    PAIRS,
    SCALE_BYTES,
    SEGMENT,
    SEGMENT_BLOCKS,
    SQUARE,
    VALUE_SIDE,
    HeadShape,
    Layer,
    codes_of,
    plain_block,
    slot_of,
    span_of,
)
from npu_forward.kernels.attention.plan import ITEM_QUERIES, visible_slots
from npu_forward.kernels.attention.sealed import read_row, sealed_block, square_of
from npu_forward.kernels.program.buffers import ceil_div, round_up
from npu_forward.kernels.program.compiler import Pointer, compiled
from npu_forward.kernels.vector.dots import HAS_WIDE_REGISTERS, accumulate, tile_of
from npu_forward.kernels.vector.lanes import full_wide, reinterpret
from npu_forward.kernels.vector.memory import CACHE_LINE, pointer_to, prefetch, store_rows
from npu_forward.kernels.vector.types import LANES

TILE = 8 if HAS_WIDE_REGISTERS else 2  # queries that meet a block together
_SHORT_TILE = TILE // 2
_SQUARE_PREFETCHES = 2 * PAIRS + 2  # two for each row of a square, and two after the last
_NO_BLOCK = -1
_SQUARES_AHEAD = 4  # how far a lone tile prefetches


class Work(NamedTuple):
    """A thread's scratch. Slots and blocks count from the task's first segment."""

    logits: Pointer  # (TILE, SEGMENT): holds int32 products, then float32 logits, then float32 weights
    weights: Pointer  # int16 (TILE, SEGMENT)
    partials: Pointer  # float32 (3, TILE, LANES): reductions, before their lanes are folded
    factors: Pointer  # float32 (3, LANES): one number for each query of the tile
    products: Pointer  # int32 (TILE, padded size)
    seen: Pointer  # int64 (queries, 2): the first slot that each query sees, and one past its last
    own: Pointer  # int64 (queries,): the address of its own block at 16 bits
    peaks: Pointer  # float32 (queries,); this and the next two are the running state of `softmax`
    denominators: Pointer
    sums: Pointer  # float32 (queries, padded size)
    blocks: Pointer  # int64: the addresses of the task's blocks, and of a segment's more to prefetch


class QueryTile(NamedTuple):
    query: int  # the index of its first query among the task's
    queries: int
    start: int  # the segment's first slot
    blocks: Pointer  # the addresses of the segment's blocks, within `Work.blocks`
    first: int  # the queries see the segment's blocks `first` to `end - 1`
    end: int
    own: int  # on a quantised cache, the block that the queries lie in, which they read at 16 bits
    own_address: int
    ahead: int  # this tile prefetches the next segment's blocks from this byte on, `pace` bytes at a time
    pace: int
    is_lone: bool  # whether it has all of the task's queries


@compiled
def carve(scratch: Pointer, shape: HeadShape) -> Work:
    """Divide a thread's scratch. Offsets count floats, so an int64 takes two and an int16 half of one."""
    queries = round_up(ITEM_QUERIES + shape.group, LANES) + LANES  # with room for a vector to overshoot
    logits = scratch
    weights = logits + TILE * SEGMENT
    partials = weights + TILE * SEGMENT // 2
    factors = partials + 3 * TILE * LANES
    products = factors + 3 * LANES
    seen = products + TILE * shape.padded_size
    own = seen + 4 * queries
    peaks = own + 2 * queries
    denominators = peaks + queries
    sums = denominators + queries
    blocks = sums + queries * shape.padded_size
    return Work(
        logits,
        pointer_to(np.int16, weights),
        partials,
        factors,
        pointer_to(np.int32, products),
        pointer_to(np.int64, seen),
        pointer_to(np.int64, own),
        peaks,
        denominators,
        sums,
        pointer_to(np.int64, blocks),
    )


@compiled
def stored_block(layer: Layer, sealed: Any, span: Pointer, block: int, kv_head: int) -> int:
    """The address of a head's block as queries in later blocks read it."""
    if sealed is None:
        return plain_block(layer, span, block, kv_head)
    return sealed_block(layer, sealed, span, block, kv_head)


@compiled
def list_blocks(
    target: Pointer, layer: Layer, sealed: Any, kv_head: int, row: int, rows: int, window: int, first: int, end: int
) -> None:
    """Write the addresses of blocks `first` to `end - 1`.

    A block that the rows do not see may have no page, so it gets the address of the nearest one that they do see.
    """
    span = span_of(layer, row)
    first_slot, _ = visible_slots(span, row, window)
    _, end_slot = visible_slots(span, row + rows - 1, window)
    lowest, highest = first_slot // BLOCK, (end_slot - 1) // BLOCK
    for block in range(first, end):
        nearest_seen = min(max(block, lowest), highest)
        target[block - first] = stored_block(layer, sealed, span, nearest_seen, kv_head)


@compiled
def list_queries(
    work: Work, layer: Layer, sealed: Any, kv_head: int, row: int, rows: int, heads: int, window: int, origin: int
) -> None:
    """Note what `heads` queries of each row see, with slots counted from `origin`."""
    span = span_of(layer, row)
    for offset in range(rows):
        first, end = visible_slots(span, row + offset, window)
        for query in range(offset * heads, (offset + 1) * heads):
            work.seen[2 * query], work.seen[2 * query + 1] = first - origin, end - origin
            if sealed is not None:
                work.own[query] = plain_block(layer, span, slot_of(span, row + offset) // BLOCK, kv_head)


@compiled
def _tile_prefetches(shape: HeadShape) -> int:
    """How many prefetches a tile makes while it multiplies one block's keys and values."""
    squares = 2 * (shape.padded_size // CHANNELS)
    return squares * _SQUARE_PREFETCHES


@compiled
def prefetch_pace(shape: HeadShape, sealed: Any, queries: int) -> int:
    """Bytes between prefetches, such that a task's tiles fetch the next segment evenly while they work on one."""
    head_bytes = shape.head_bytes
    if sealed is not None:
        head_bytes = sealed.format.head_bytes
    return ceil_div(head_bytes, ceil_div(queries, TILE) * _tile_prefetches(shape))


@compiled
def next_tile(work: Work, shape: HeadShape, sealed: Any, query: int, queries: int, start: int, pace: int) -> QueryTile:
    """The tile that begins at `query`. On a quantised cache, its queries all lie in one block."""
    count = min(TILE, queries - query)
    own, own_address = _NO_BLOCK, 0
    if sealed is not None:
        own_slot = work.seen[2 * query + 1] - 1
        own, own_address = (own_slot - start) // BLOCK, work.own[query]
        while work.own[query + count - 1] != own_address:
            count -= 1
    # Queries are in the order of their rows, so the first sees the earliest slots and the last the latest.
    last_query = query + count - 1
    first_slot = max(work.seen[2 * query] - start, 0)
    end_slot = min(work.seen[2 * last_query + 1] - start, SEGMENT)
    first, end = first_slot // BLOCK, ceil_div(end_slot, BLOCK)
    ahead = query // TILE * _tile_prefetches(shape) * pace
    blocks = work.blocks + start // BLOCK
    return QueryTile(query, count, start, blocks, first, end, own, own_address, ahead, pace, count == queries)


@compiled
def block_at(tile: QueryTile, block: int) -> int:
    """The address at which the tile's queries read a block of the segment."""
    return tile.own_address if block == tile.own else int(tile.blocks[block])


@compiled
def _multiply_rows(sums: Any, rows: Pointer, stride: int, square: Any, packing: Any, ahead: Pointer, pace: int) -> Any:
    """Add the products of `rows` and one square to `sums`, and meanwhile prefetch from `ahead` on."""
    for row in range(PAIRS):
        prefetch(ahead)
        prefetch(ahead + pace)
        ahead += 2 * pace
        sums = accumulate(sums, rows + 2 * row, stride, read_row(square, row, packing))
    prefetch(ahead)
    prefetch(ahead + pace)
    return sums


@compiled
def _upcoming_square(tile: QueryTile, block: int, side: int, index: int, shape: HeadShape) -> Pointer:
    """The 16-bit square that a tile will read `_SQUARES_AHEAD` squares after this one.

    A tile reads its keys block by block, then its values index by index, and then the keys of the next segment.
    """
    squares, blocks = shape.padded_size // CHANNELS, tile.end - tile.first
    side_squares = squares * blocks
    if side == KEY_SIDE:
        turn = (block - tile.first) * squares + index + _SQUARES_AHEAD
    else:
        turn = side_squares + index * blocks + block - tile.first + _SQUARES_AHEAD
    if side_squares <= turn < 2 * side_squares:
        index, offset = divmod(turn - side_squares, blocks)
        return pointer_to(np.uint8, codes_of(tile.blocks[tile.first + offset], VALUE_SIDE, shape) + index * SQUARE)
    first = tile.first
    if turn >= side_squares:
        first, turn = SEGMENT_BLOCKS, turn - 2 * side_squares
    offset, index = divmod(turn, squares)
    address = tile.blocks[first + offset]
    if index == 0:
        for at in range(0, SCALE_BYTES, CACHE_LINE):
            prefetch(pointer_to(np.uint8, address + at))
    return pointer_to(np.uint8, codes_of(address, KEY_SIDE, shape) + index * SQUARE)


@compiled
def _multiply_square(
    sums: Any,
    rows: Pointer,
    stride: int,
    tile: QueryTile,
    block: int,
    side: int,
    index: int,
    shape: HeadShape,
    packing: Any,
) -> Any:
    """Multiply by square `index` of a block's keys or values.

    Several tiles share the prefetching of the next segment. A lone tile at 16 bits, as in decode, is bound by memory,
    and is faster if it prefetches just ahead of itself, in the order in which it reads.
    """
    earlier_squares = side * (shape.padded_size // CHANNELS) + index
    ahead = pointer_to(np.uint8, tile.blocks[block + SEGMENT_BLOCKS] + tile.ahead)
    ahead += earlier_squares * _SQUARE_PREFETCHES * tile.pace
    if packing is not None and block != tile.own:
        square = square_of(tile.blocks[block], side, index, shape, packing)
        return _multiply_rows(sums, rows, stride, square, packing, ahead, tile.pace)
    pace = tile.pace
    if packing is None and tile.is_lone:
        ahead, pace = _upcoming_square(tile, block, side, index, shape), CACHE_LINE
    square = square_of(block_at(tile, block), side, index, shape, None)
    return _multiply_rows(sums, rows, stride, square, None, ahead, pace)


@compiled
def key_packing(sealed: Any) -> Any:
    """None for a 16-bit cache. Numba settles a test for None when it compiles, but only on an argument."""
    if sealed is None:
        return None
    return sealed.format.keys


@compiled
def _value_packing(sealed: Any) -> Any:
    if sealed is None:
        return None
    return sealed.format.values


@compiled
def no_sums() -> Any:
    """An int32 zero for each slot of a block."""
    return reinterpret(np.int32, full_wide(0.0, BLOCK))


@compiled
def _multiply_keys(zeros: Any, work: Work, tile: QueryTile, queries: Pointer, shape: HeadShape, packing: Any) -> None:
    for block in range(tile.first, tile.end):
        sums = zeros
        for index in range(shape.padded_size // CHANNELS):
            rows = queries + index * CHANNELS
            sums = _multiply_square(sums, rows, shape.padded_size, tile, block, KEY_SIDE, index, shape, packing)
        store_rows(pointer_to(np.int32, work.logits) + block * BLOCK, SEGMENT, sums)


@compiled
def _multiply_values(zeros: Any, work: Work, tile: QueryTile, shape: HeadShape, packing: Any) -> None:
    for index in range(shape.padded_size // CHANNELS):
        sums = zeros
        for block in range(tile.first, tile.end):
            rows = work.weights + block * BLOCK
            sums = _multiply_square(sums, rows, SEGMENT, tile, block, VALUE_SIDE, index, shape, packing)
        store_rows(work.products + index * CHANNELS, shape.padded_size, sums)


@compiled
def multiply_keys(work: Work, tile: QueryTile, queries: Pointer, shape: HeadShape, sealed: Any) -> None:
    """Into `work.logits`. Rows past the tile's last query may be computed too, and are never read."""
    queries += tile.query * shape.padded_size
    if tile.queries > _SHORT_TILE:
        _multiply_keys(tile_of(TILE, no_sums()), work, tile, queries, shape, key_packing(sealed))
    else:
        _multiply_keys(tile_of(_SHORT_TILE, no_sums()), work, tile, queries, shape, key_packing(sealed))


@compiled
def multiply_values(work: Work, tile: QueryTile, shape: HeadShape, sealed: Any) -> None:
    """From `work.weights` into `work.products`."""
    if tile.queries > _SHORT_TILE:
        _multiply_values(tile_of(TILE, no_sums()), work, tile, shape, _value_packing(sealed))
    else:
        _multiply_values(tile_of(_SHORT_TILE, no_sums()), work, tile, shape, _value_packing(sealed))
