"""Each cache format through the whole engine, and the blocks that sliding windows give back."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import BLOCK, HeadShape
from npu_forward.runtime.cache.pages import ROLLBACK, page_bytes
from npu_forward.runtime.models.decoder.cache_format import sealed_format
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.runtime.options import LoadOptions
from tests.support.batches import megabytes, pages_in_use, request, result, run
from tests.support.passes import logits_in_random_passes
from tests.support.tiny import random_ids

QUANTISED = ["u8", "i8", "u4"]
FAMILIES = ["llama", "gpt_oss"]  # the second has sinks, and a sliding layer


@pytest.mark.parametrize(("kv", "least", "most"), [("u8", 1e-4, 0.03), ("i8", 1e-4, 0.03), ("u4", 0.02, 0.2)])
def test_a_quantised_cache_changes_the_logits_a_little_from_the_second_block_on(load, kv, least, most):
    ids = random_ids(300)
    plain, quantised = load().logits(ids), load(kv=kv).logits(ids)
    assert quantised[:BLOCK].tobytes() == plain[:BLOCK].tobytes()
    assert least < np.linalg.norm(quantised - plain) / np.linalg.norm(plain) < most


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kv", QUANTISED)
def test_chunking_neighbours_threads_and_backend_change_no_bit(load, family, kv):
    alone, forward = load(family, kv=kv, threads=1), load(family, kv=kv, backend="emulate").batcher.forward

    @settings(max_examples=4)
    @given(st.lists(st.sampled_from([1, 31, 32, 33, 64, 129, 257, 530]), min_size=2, max_size=4), st.integers(0, 999))
    def check(lengths, seed):
        prompts = [random_ids(length, seed + index) for index, length in enumerate(lengths)]
        together = logits_in_random_passes(forward, prompts, np.random.RandomState(seed))
        for prompt, rows in zip(prompts, together, strict=True):
            expected = alone.logits(prompt)
            assert all(row.tobytes() == expected[position].tobytes() for position, row in rows.items())

    check()
    assert pages_in_use(forward) == 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kv", ["16bit", *QUANTISED])
def test_rolling_back_wrong_guesses_leaves_no_trace(load, family, kv):
    engine, ids, random = load(family, kv=kv), random_ids(400), np.random.RandomState(0)
    expected, forward = engine.logits(ids), engine.batcher.forward
    cache = forward.new_cache()
    while (start := cache.position) < len(ids):
        end = min(start + random.choice([1, 5, 31, 32, 70]), len(ids))
        guesses = random_ids(random.choice([0, 1, 9, ROLLBACK]), start + 1)
        logits = forward.run([Chunk(ids[start:end] + guesses[:4], cache, end - start + len(guesses[:4]))])
        assert logits[: end - start].tobytes() == expected[start:end].tobytes()
        for at in range(4, len(guesses), 7):
            forward.run([Chunk(guesses[at : at + 7], cache)])
        cache.truncate(end)


@pytest.mark.parametrize("options", [{"kv": "u8"}, {"family": "mistral"}])
def test_a_rollback_that_cannot_be_exact_is_an_error(load, options):
    forward = load(**options).batcher.forward
    cache = forward.new_cache()
    for _ in range(2):
        forward.run([Chunk(random_ids(200), cache)])
    with pytest.raises(ValueError, match="no longer holds"):
        cache.truncate(70)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kv", ["16bit", *QUANTISED])
def test_prefix_hits_and_preemption_change_no_bit(load, family, kv):
    stem = random_ids(200)
    requests = [request(stem[:length] + random_ids(more, 1), 70) for length, more in [(200, 0), (128, 0), (97, 40)] * 2]
    plain = load(family, kv=kv, prefix_cache_mb=0, speculate="off").batcher
    expected = [result(*run(plain, each)) for each in requests]
    tight = load(family, kv=kv, kv_pool_mb=2 * megabytes(plain, 140), speculate="off").batcher
    growing = [request(random_ids(60, seed), 190) for seed in range(2)]
    assert [result(each) for each in run(tight, *growing)] == [result(*run(plain, each)) for each in growing]
    assert tight.preemptions or family == "gpt_oss"  # whose sliding layer needs less than it was given
    batcher = load(family, kv=kv).batcher
    sequences = run(batcher, *requests[:3]) + run(batcher, *requests[3:])
    assert [result(sequence) for sequence in sequences] == expected
    assert [sequence.cached_tokens for sequence in sequences[3:]] == [192, 96, 128]
    assert pages_in_use(batcher.forward) == batcher.prefix_cache.pages


@pytest.mark.parametrize("options", [{"kv": "u4"}, {"family": "gpt_oss"}, {"family": "gpt_oss", "kv": "u8"}])
def test_the_batch_check_leaves_the_answer_as_it_is(load, options):
    ids = random_ids(300)
    assert (
        load(check=True, **options).generate(ids, max_tokens=3).ids == load(**options).generate(ids, max_tokens=3).ids
    )


@pytest.mark.parametrize("prefix_cache_mb", [0, None])
def test_a_sliding_model_runs_its_whole_context_in_a_pool_that_holds_less_than_half(load, prefix_cache_mb):
    large = load("mistral", speculate="off").batcher
    pool = 13 * large.forward.layers * large.forward.pool.page_bytes / 2**20
    small = load("mistral", kv_pool_mb=pool, prefix_cache_mb=prefix_cache_mb, speculate="off").batcher
    for _ in range(2):
        asked = request(random_ids(900), 124)
        assert result(*run(small, asked)) == result(*run(large, asked))
    assert not small.preemptions


def test_only_the_sliding_layers_give_blocks_back(load):
    forward = load("gemma3_text").batcher.forward
    cache = forward.new_cache()
    for _ in range(4):
        forward.run([Chunk(random_ids(256), cache)])
    cache.trim()
    assert pages_in_use(forward) == 1024 // BLOCK + 2


@pytest.mark.parametrize(("kv", "share"), [("u8", 0.58), ("i8", 0.55), ("u4", 0.34)])
def test_a_sealed_page_takes_its_share_of_a_16_bit_one(kv, share):
    shape = HeadShape.of(15, 5, 64)
    assert page_bytes(shape, sealed_format(LoadOptions(kv=kv), shape)) / shape.page_bytes <= share


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv": "i8", "kv_keys": "channel"}, "i8 cache cannot group its keys by channel"),
        ({"kv": "u8", "kv_group": 32}, "kv_group must .* head size of 40"),
        ({"kv": "u4", "kv_group": 20}, "kv_group must be a multiple of 32"),
        ({"kv_group": 32}, "for a quantised cache"),
        ({"kv": "u8", "kv_pool_mb": 0.02}, "pool is too small"),
    ],
)
def test_a_format_that_cannot_work_is_refused_by_name(load, options, named):
    with pytest.raises(InputError, match=named):
        load(**options)
