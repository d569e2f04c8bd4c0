"""Drives the attention kernel on given floats, and states plainly, in float64, what it should compute."""

from typing import NamedTuple

import numpy as np

from npu_forward.kernels.attention.pages import BLOCK, HeadShape
from npu_forward.kernels.attention.scores import CERTAINTY
from npu_forward.kernels.attention.sealed import Sealed, SealedFormat
from npu_forward.kernels.attention.steps import Attention, Scoring, Span
from npu_forward.kernels.program.buffers import round_up
from npu_forward.kernels.program.steps import Step, count
from npu_forward.kernels.steps.projection import Input, Rotation
from npu_forward.runtime.cache.pages import MAX_ROWS, PagePool, QuantisedCache, SequenceCache
from tests.support.attention_kernels import put_row

FORMATS = {
    "u8": {"bits": 8, "symmetric": False, "keys_by_channel": True, "group": 32},
    "u4": {"bits": 4, "symmetric": False, "keys_by_channel": True, "group": 32},
    "u4 by token": {"bits": 4, "symmetric": False, "keys_by_channel": False, "group": 0},
    "i8": {"bits": 8, "symmetric": True, "keys_by_channel": False, "group": 32},
}


class Tokens(NamedTuple):
    """float32 (tokens, heads, size), with fewer heads for keys and values."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray

    def cut(self, first, end):
        return Tokens(*(part[first:end] for part in self))


def random_tokens(length, heads=4, kv_heads=2, size=64, seed=0):
    random = np.random.RandomState(seed)
    return Tokens(*(random.standard_normal((length, n, size)).astype(np.float32) for n in (heads, kv_heads, kv_heads)))


class Rig:
    """One layer of attention, on shuffled pages that start out full of NaN."""

    def __init__(
        self, team, like, *, window=0, sinks=None, cache_format=None, sparse=None, tap=None, pages=80, threads=1
    ):
        self.team, self.window, self.tap, self._sinks = team, window, tap, sinks
        (_, heads, size), kv_heads = like.queries.shape, like.keys.shape[1]
        self.shape = shape = HeadShape.of(heads, kv_heads, size)
        self.format = cache_format and SealedFormat.of(shape, **cache_format)
        self.pool, self.open_pool = _dirty_pool(shape, pages, self.format), _dirty_pool(shape, 32, None)
        sealed = self.format and Sealed(self.format, self.pool.memory)
        plain = self.open_pool if sealed else self.pool
        self.attention = Attention(shape, plain.memory, 1, MAX_ROWS, sealed, sparse, threads)
        self._layer, self._plan = self.attention.layer(0, size**-0.5), self.attention.plan(window)
        self._inputs = np.zeros((MAX_ROWS, heads + 2 * kv_heads, size), np.float32)
        width, self._rows = round_up(heads * size, 64), count()
        ones, parts = np.ones(width, np.float32), width // 64
        rotation = Rotation(ones, np.eye(parts, dtype=np.float32), parts, width, shifts=ones * 0)
        self._outputs = np.zeros((MAX_ROWS, width), np.float32)
        target = Input(rotation, self._outputs.astype(np.int8), np.zeros(MAX_ROWS, np.float32), self._outputs, True)
        self._storing = [*self.attention.planning_steps(), Step(put_row, self._inputs, self._layer, over=self._rows)]
        self._attending = self.attention.steps(self._layer, self._plan, target, self._rows, sinks, tap)

    def new_cache(self):
        if self.format:
            return QuantisedCache(self.pool, 1, [self.window], self.open_pool)
        return SequenceCache(self.pool, 1, [self.window])

    def run(self, *chunks):
        """Each chunk is (tokens, cache, more fields of its span). Returns their rows (rows, heads, size)."""
        spans, end = [], 0
        for tokens, cache, fields in chunks:
            rows = len(tokens.queries)
            self._inputs[end : end + rows] = np.concatenate(tokens, axis=1)
            cache.reserve(rows)
            table, sealed_table = cache.tables
            spans.append(Span(rows, cache.slots, table, rows, sealed_table=sealed_table, **fields))
            end += rows
        self._rows[0] = end
        self.attention.set_spans(spans)
        scored = any(span.scoring for span in spans)
        scoring = self.attention.scoring_steps(self._layer, self._plan, self._sinks) if scored else []
        self.team.run_steps(*self._storing, *self._attending, *scoring)
        for span, (_, cache, _) in zip(spans, chunks, strict=True):
            cache.advance(span.rows)
        heads = self.shape.kv_heads * self.shape.group
        return self._outputs[:end, : heads * self.shape.size].reshape(end, heads, -1).copy()

    def attend(self, tokens, chunk=MAX_ROWS, cache=None, **fields):
        """Every row's result, a chunk at a time."""
        used = cache or self.new_cache()
        starts = range(0, len(tokens.queries), chunk)
        outputs = np.concatenate([self.run((tokens.cut(at, at + chunk), used, fields)) for at in starts])
        if not cache:
            used.release()
        return outputs


def _dirty_pool(shape, pages, sealed_as):
    pool = PagePool(shape, pages, sealed_as)
    pool.memory[:] = 0xFF
    pool.take(pages)
    pool.release(np.arange(pages, dtype=np.int32))
    np.random.RandomState(0).shuffle(pool._returned)
    return pool


def new_scoring(slots, *window):
    return Scoring(np.zeros((1, round_up(slots, BLOCK)), np.int64), *window)


def mass_of(scoring):
    return scoring.mass[0] / CERTAINTY


def causal(length, window=0):
    """Which key (column) each query (row) sees."""
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    return (distance >= 0) & (distance < (window or length))


def logits_of(queries, keys):
    """(heads, queries, keys)"""
    keys = np.repeat(keys.astype(np.float64), queries.shape[1] // keys.shape[1], axis=1)
    return queries.astype(np.float64).transpose(1, 0, 2) @ keys.transpose(1, 2, 0) / np.sqrt(queries.shape[2])


def softmax(logits, visible, sinks=None):
    """A sink is one more column, which is then dropped."""
    sinks = np.full(len(logits), -np.inf) if sinks is None else sinks
    column = np.broadcast_to(sinks[:, None, None], (*logits.shape[:2], 1))
    logits = np.concatenate([np.where(visible, logits, -np.inf), column], axis=2)
    powers = np.exp(logits - logits.max(axis=2, keepdims=True))
    return (powers / powers.sum(axis=2, keepdims=True))[:, :, :-1]


def weighted(probabilities, values):
    """(queries, heads, size)"""
    values = np.repeat(values.astype(np.float64), len(probabilities) // values.shape[1], axis=1)
    return (probabilities @ values.transpose(1, 0, 2)).transpose(1, 0, 2)


def oracle(tokens, visible=None, sinks=None):
    visible = causal(len(tokens.queries)) if visible is None else visible
    return weighted(softmax(logits_of(tokens.queries, tokens.keys), visible, sinks), tokens.values)


def assert_close(found, expected, tolerance=1e-3):
    """Each head's error, relative to its length. int16 codes cost about 2e-4."""
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < tolerance


def decoded(rig, cache, cache_format):
    """The keys and values of a quantised cache's full blocks, (slots, heads, size), from the documented layout."""
    shape, bits, symmetric = rig.shape, cache_format["bits"], cache_format["symmetric"]
    squares, full = shape.padded_size // 32, cache.slots // BLOCK
    found = np.zeros((2, full * BLOCK, shape.kv_heads, shape.padded_size))
    for block, head in np.ndindex(full, shape.kv_heads):
        data = rig.pool.memory[cache.table[block, 0]].reshape(shape.kv_heads, -1)[head]
        scales, data = data[:256].view(np.float32).reshape(2, BLOCK), data[256:]
        for side in range(2):
            by_channel = side == 0 and cache_format["keys_by_channel"]
            groups = squares if by_channel or cache_format["group"] == 32 else 1
            ranges, codes, data = np.split(data, np.cumsum([groups * (64 if symmetric else 128), squares * 128 * bits]))
            ranges = ranges.view(np.int16).reshape(groups, -1, 32).astype(np.float64)
            steps, lows = ranges[:, 0], -127 * ranges[:, 0] if symmetric else ranges[:, 1]
            if bits == 4:
                codes = np.concatenate([codes.reshape(-1, 32) >> 4, codes.reshape(-1, 32) & 15], axis=1)
            order = (2, 0, 1, 3) if side == 0 else (1, 3, 0, 2)
            codes = codes.reshape(squares, 16, 32, 2).transpose(order).reshape(BLOCK, -1)  # (slots, channels)
            width = shape.padded_size // groups
            steps, lows = (each.ravel() if by_channel else np.repeat(each.T, width, axis=1) for each in (steps, lows))
            found[side, block * BLOCK : (block + 1) * BLOCK, head] = (lows + steps * codes) * scales[side, :, None]
    return found[..., : shape.size]


def sealed_oracle(tokens, keys, values, visible=None, sinks=None):
    """The result and the probabilities, when each query reads these keys and values before its own block."""
    length = len(tokens.queries)
    keys, values = (
        np.concatenate([keys, tokens.keys[len(keys) :]]),
        np.concatenate([values, tokens.values[len(keys) :]]),
    )
    own = np.equal.outer(np.arange(length) // BLOCK, np.arange(length) // BLOCK)
    logits = np.where(own, logits_of(tokens.queries, tokens.keys), logits_of(tokens.queries, keys))
    probabilities = softmax(logits, causal(length) if visible is None else visible, sinks)
    return weighted(probabilities * own, tokens.values) + weighted(probabilities * ~own, values), probabilities
