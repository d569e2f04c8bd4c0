"""A row's logits depend on its own sequence's earlier tokens, and on nothing else."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.passes import logits_in_random_passes

EDGES = [1, 15, 16, 17, 31, 32, 33, 127, 128, 129, 255, 256, 257, 530]
ROUTES = [
    {"threads": 1},
    {"threads": 3},
    {"split": "0"},
    {"split": "1"},
    {"backend": "emulate"},
    {"backend": "emulate", "split": "0", "threads": 1},
    {"backend": "emulate", "split": "1"},
]
EVERYDAY = [("llama", "int8"), ("gemma3_text", "int8"), ("qwen3_moe", "int6"), ("gpt_oss", "int4")]
MODELS = [
    pytest.param(
        {"family": family, "weights": weights}, marks=() if (family, weights) in EVERYDAY else pytest.mark.slow
    )
    for family in tiny.CONFIGS
    for weights in ("int8", "int6", "int5", "int4")
]


def name_of(options):
    return "-".join(map(str, options.values()))


@pytest.mark.parametrize("model", MODELS, ids=name_of)
def test_every_route_gives_the_same_bits(load, model):
    ids = tiny.random_ids(max(EDGES))
    expected = load(**model, threads=2).logits(ids)
    for route in ROUTES:
        engine = load(**model, **route)
        for length in EDGES:
            assert engine.logits(ids[:length]).tobytes() == expected[:length].tobytes(), (route, length)


@pytest.mark.parametrize("model", MODELS, ids=name_of)
def test_chunking_and_neighbours_change_no_bit(load, model):
    engine = load(**model)

    @settings(max_examples=10)
    @given(lengths=st.lists(st.sampled_from(EDGES), min_size=1, max_size=4), seed=st.integers(0, 2**16))
    def check(lengths, seed):
        prompts = [tiny.random_ids(length, seed + index) for index, length in enumerate(lengths)]
        together = logits_in_random_passes(engine.batcher.forward, prompts, np.random.RandomState(seed))
        for prompt, rows in zip(prompts, together, strict=True):
            alone = engine.logits(prompt)
            assert len(prompt) - 1 in rows
            assert all(row.tobytes() == alone[position].tobytes() for position, row in rows.items())

    check()


def test_earlier_passes_leave_nothing_behind(load):
    """int4 has no zero level, so it leaves traces in the padding, which Granite's embedding multiplier would grow."""
    engine = load("granite", weights="int4")
    assert len({engine.logits(tiny.PROMPT[:4]).tobytes() for _ in range(100)}) == 1
