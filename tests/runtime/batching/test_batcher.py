"""Continuous batching, preemption and the prefix cache, on the engine's own token interface."""

import random

import pytest

from npu_forward.kernels.attention.pages import BLOCK
from tests.support.batches import megabytes, request, result, run
from tests.support.tiny import random_ids


def held_by_requests(batcher):
    return batcher.forward.pool.used - batcher.prefix_cache.pages


@pytest.fixture
def plain(load):
    return load(prefix_cache_mb=0, speculate="off", threads=1).batcher


@pytest.mark.parametrize("seed", range(4))
def test_random_arrivals_and_cancellations_in_a_small_pool_change_no_answer(load, plain, seed):
    chance, stem = random.Random(seed), random_ids(150)
    requests = [
        request(
            stem[: chance.choice([0, 31, 32, 64, 150])] + random_ids(chance.randint(1, 40), chance.randrange(3)),
            max_tokens=chance.randint(1, 70),
            seed=chance.choice([None, index]),
            prompt_logprobs=index % 5 == 0,
        )
        for index in range(24)
    ]
    batcher = load(
        kv_pool_mb=megabytes(plain, 10 * BLOCK), prefix_cache_mb=megabytes(plain, 6 * BLOCK), threads=1
    ).batcher
    sequences = []
    for each in requests:
        sequences.append(batcher.add(each))
        for _ in range(chance.randrange(6)):
            batcher.step()
        if chance.random() < 0.2:
            batcher.finish(chance.choice(sequences))
    for index in range(4):  # together these outgrow the pool, however fast the others have gone
        sequences.append(batcher.add(request(random_ids(20, seed=10 + index), max_tokens=150)))
    run(batcher)
    assert batcher.preemptions and any(each.cached_tokens for each in sequences) and not held_by_requests(batcher)
    for sequence in sequences:
        assert 0 <= sequence.cached_tokens < len(sequence.job.prompt)
        if sequence.finish_reason != "cancelled":
            assert result(sequence) == result(*run(plain, sequence.job))


def test_a_long_prompt_does_not_stall_a_stream(plain):
    stream = plain.add(request([1], max_tokens=100))
    plain.step()
    long = plain.add(request(random_ids(1000)))
    for passes in range(1, 8):
        plain.step()
        assert (stream.generated, long.cache.position) == (1 + passes, 127 * passes)


def test_a_failure_ends_only_its_own_request(plain):
    class Broken:
        def mask(self, logits):
            raise RuntimeError("broken")

    failed = plain.add(request([1, 2]), Broken())
    [sound] = run(plain, request([3, 4]))
    assert failed.finish_reason == "error" and result(sound) == result(*run(plain, sound.job))
    assert not held_by_requests(plain)


def test_the_cache_supplies_whole_blocks_and_changes_nothing(load, plain):
    batcher, long = load().batcher, random_ids(4 * BLOCK)
    new_ending, new_start = [*long[:70], *random_ids(50, seed=1)], [*random_ids(BLOCK, seed=2), *long[BLOCK:]]
    for prompt, blocks in [(long, 0), (long, 3), (new_ending, 2), (new_ending, 3), (new_start, 0)]:
        [sequence] = run(batcher, request(prompt))
        assert sequence.cached_tokens == blocks * BLOCK and result(sequence) == result(*run(plain, sequence.job))


def test_an_answer_is_cached_for_the_next_turn(load):
    batcher = load().batcher
    [first] = run(batcher, request(random_ids(10), max_tokens=2 * BLOCK))
    assert run(batcher, request([*first.tokens, 1, 2]))[0].cached_tokens == 2 * BLOCK


def test_the_least_recently_used_prompt_is_evicted(load, plain):
    batcher = load(prefix_cache_mb=megabytes(plain, 4 * BLOCK)).batcher
    a, b, c = (request(random_ids(2 * BLOCK + 1, seed)) for seed in range(3))
    assert [run(batcher, each)[0].cached_tokens // BLOCK for each in (a, b, a, c, a, b)] == [0, 0, 2, 0, 2, 0]


def test_blocks_with_one_hash_are_told_apart_by_their_tokens(load, plain):
    class Colliding(int):
        def __hash__(self):
            return 0

    batcher = load().batcher
    first, second = (request([Colliding(token) for token in random_ids(BLOCK + 1, seed)]) for seed in range(2))
    assert [run(batcher, each)[0].cached_tokens for each in (first, second, first)] == [0, 0, BLOCK]


def test_requests_that_end_meanwhile_do_not_push_out_a_running_chat(load, plain):
    batcher = load(prefix_cache_mb=megabytes(plain, 20 * BLOCK), speculate="off").batcher
    chat = batcher.add(request(random_ids(12 * BLOCK), max_tokens=20))
    for _ in range(2):
        batcher.step()
    run(batcher, *(request(random_ids(3 * BLOCK, seed), max_tokens=1) for seed in (1, 2, 3)))
    assert run(batcher, request([*chat.tokens, 1]))[0].cached_tokens == 12 * BLOCK
    assert len(batcher.prefix_cache) == 20
