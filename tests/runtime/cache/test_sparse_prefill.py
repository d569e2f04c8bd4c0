"""Sparse prefill through the whole engine."""

import pytest

from npu_forward.errors import InputError
from npu_forward.runtime.cache.sparse_prefill import sparse_end
from tests.support.batches import megabytes, pages_in_use, request, result, run
from tests.support.tiny import random_ids


def answer(engine, prompt):
    return result(*run(engine.batcher, request(prompt)))


@pytest.mark.parametrize(
    ("tokens", "window", "end"),
    [(5, 0, 0), (291, 0, 0), (292, 0, 192), (8000, 0, 7872), (8000, 8, 7872), (900, 400, 448)],
)
def test_the_dense_tail_begins_on_a_block_and_covers_the_scoring_window(tokens, window, end):
    assert sparse_end(tokens, window) == end


def test_it_changes_the_answer_only_where_it_has_blocks_to_leave_out(load):
    dense, sparse, ids = load(), load(sparse_prefill=0.3), random_ids(700)
    assert answer(sparse, ids[:291]) == answer(dense, ids[:291])
    assert answer(sparse, ids) != answer(dense, ids)
    assert answer(load(sparse_prefill=1), ids) == answer(dense, ids)


@pytest.mark.parametrize("options", [{}, {"kv": "u4"}, {"family": "gpt_oss"}], ids=["plain", "u4", "sinks-window"])
def test_neighbours_prefix_hits_and_preemption_change_no_bit(load, options):
    stem, options = random_ids(800), options | {"sparse_prefill": 0.5}
    late_change = [*stem[:370], 7, *stem[371:700]]  # differs only in the second half of a sparse block
    prompts = [stem[:9], stem[:700], late_change, stem[:483], stem, stem[:700], stem[:250]]
    requests = [request(prompt, 20) for prompt in prompts]
    plain = load(prefix_cache_mb=0, threads=1, **options).batcher
    expected = [result(*run(plain, each)) for each in requests]
    batcher = load(**options).batcher
    sequences = [batcher.add(each) for each in requests]
    for _ in range(25):
        batcher.step()
    batcher.make_room(batcher.forward.pool.pages)
    assert batcher.preemptions
    run(batcher)
    assert [result(sequence) for sequence in sequences] == expected
    assert [result(*run(batcher, each)) for each in requests] == expected
    assert pages_in_use(batcher.forward) == batcher.prefix_cache.pages


def test_a_prefix_hit_takes_whole_sparse_blocks_and_a_tail_only_if_it_begins_at_the_same_place(load):
    batcher, stem = load(sparse_prefill=0.5).batcher, random_ids(800)
    prompts = [stem[:700], stem[:701], [*stem[:370], 7, *stem[371:700]], stem, stem[:500]]
    assert [run(batcher, request(prompt))[0].cached_tokens for prompt in prompts] == [0, 672, 320, 576, 384]


def test_half_of_a_sparse_block_is_no_hit(load):
    asked, plain = request(random_ids(700)), load(sparse_prefill=0.5).batcher
    batcher = load(sparse_prefill=0.5, prefix_cache_mb=megabytes(plain, 7 * 32)).batcher
    first, second = run(batcher, asked) + run(batcher, asked)
    assert (second.cached_tokens, result(second)) == (192, result(first))


def test_what_needs_causal_attention_is_refused_by_name(load):
    engine = load(sparse_prefill=0.9)
    assert not engine.batcher.speculator
    with pytest.raises(InputError, match=r"sparse_prefill is not causal.*prompt logprobs"):
        engine.batcher.add(request([1, 2, 3], prompt_logprobs=True))
    with pytest.raises(InputError, match=r"sparse_prefill is not causal.*logits"):
        engine.logits([1, 2, 3])
    with pytest.raises(InputError, match=r"sparse_prefill is not causal.*NPU_BATCH_CHECK"):
        load(sparse_prefill=0.9, check=True)


def test_a_prompt_too_long_to_estimate_is_refused():
    with pytest.raises(InputError, match="up to 262144 tokens"):
        sparse_end(300_000)
