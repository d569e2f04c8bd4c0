"""Eviction by score: the rule against a simulation on lists, and the engine's promises while it is on."""

import numpy as np
import pytest

from npu_forward import Engine
from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import BLOCK, HeadShape
from npu_forward.runtime.cache.eviction import Eviction, Evictor
from npu_forward.runtime.cache.pages import PagePool, SequenceCache
from tests.support.attention import FORMATS, Rig, assert_close, causal, decoded, oracle, random_tokens, sealed_oracle
from tests.support.batches import megabytes, pages_in_use, request, result, run
from tests.support.tiny import random_ids, write_checkpoint


def kept_positions(rule, prompt, length, mass_of, layers=2, chunk=5):
    """Feed an evictor `mass_of(layer, query, position)`, and list what each layer holds after each decode step."""
    cache, evictor = SequenceCache(PagePool(HeadShape.of(1, 1, 2), 200), layers), Evictor(rule, prompt, layers)
    starts, history = {}, []  # the first position on each page

    def held(layer):
        return [starts[page] + at for page in cache.table[: cache.blocks, layer] for at in range(BLOCK)][: cache.slots]

    while (position := cache.position) < length:
        rows = min(chunk, evictor.next_stop(position) - position)
        scoring = evictor.scoring(cache, rows)
        cache.reserve(rows)
        for at in range(-position % BLOCK, rows, BLOCK):
            starts.update(dict.fromkeys(cache.table[(cache.slots + at) // BLOCK].tolist(), position + at))
        cache.advance(rows)
        for layer in range(layers if scoring else 0):
            for query in range(cache.position - min(scoring.window, rows), cache.position):
                scoring.mass[layer, : cache.slots] += [mass_of(layer, query, at) * (at <= query) for at in held(layer)]
        evictor.follow(cache, scoring)
        if cache.position >= prompt:
            history.append([held(layer) for layer in range(layers)])
    return history


def simulated(rule, prompt, length, mass_of, layer):
    held, totals, counts, history = list(range(prompt - 1)), {}, {}, []
    for last in range(prompt - 1, length):
        queries = range(max(prompt - rule.window, 0), prompt) if last < prompt else [last]
        held.append(last)
        raw = [sum(mass_of(layer, query, at) for query in queries if query >= at) for at in held]
        for index, at in enumerate(held):
            totals[at] = totals.get(at, 0) + max(raw[index : index + 7])
            counts[at] = counts.get(at, 0) + sum(query >= at for query in queries)
        if len(held) >= rule.budget + BLOCK:
            blocks = [held[at : at + BLOCK] for at in range(0, len(held), BLOCK)]
            candidates = blocks[rule.start // BLOCK : len(held) // BLOCK - rule.recent // BLOCK]
            candidates.sort(key=lambda block: sum(totals[at] / (counts[at] if rule.normalised else 1) for at in block))
            for block in candidates[: len(candidates) - (rule.budget - rule.start - rule.recent) // BLOCK]:
                held = [at for at in held if at not in block]
        history.append(list(held))
    return history


def scattered(layer, query, position):
    return hash((layer, query, position)) % 1000 * (hash((layer, position // 9)) % 7)


@pytest.mark.parametrize("normalised", [True, False])
@pytest.mark.parametrize(("prompt", "length"), [(3, 300), (20, 270), (255, 300), (501, 600)])
def test_each_layer_keeps_what_the_plain_rule_says(prompt, length, normalised):
    rule = Eviction(224, recent=64, normalised=normalised)
    history = kept_positions(rule, prompt, length, scattered)
    for layer in range(2):
        assert [held[layer] for held in history] == simulated(rule, prompt, length, scattered, layer)


def test_layers_choose_for_themselves():
    [(first, second)] = kept_positions(Eviction(256), 800, 800, scattered, chunk=256)
    assert len(first) == len(second) == 256
    assert first != second


def test_703_tokens_are_kept_and_704_lose_the_older_block_of_a_tie():
    before, after = kept_positions(Eviction(672), 703, 704, lambda *_: 0, layers=1, chunk=256)
    assert before == [list(range(703))]
    assert after == [[*range(32), *range(64, 704)]]


def test_a_plain_sum_favours_old_tokens_and_a_normalised_one_does_not():
    def kept(normalised):
        rule = Eviction(96, recent=32, normalised=normalised)
        return kept_positions(rule, 1, 128, lambda _layer, _query, position: 100 + position // 8, layers=1)[-1][0][32]

    assert (kept(False), kept(True)) == (32, 64)


@pytest.mark.parametrize("cache_format", [None, FORMATS["u8"]], ids=["16bit", "u8"])
def test_attention_after_an_eviction_is_dense_attention_without_those_keys(team, cache_format):
    tokens = random_tokens(380)
    rig, visible = Rig(team, tokens, cache_format=cache_format), causal(380)
    cache = rig.new_cache()
    rig.attend(tokens.cut(0, 300), cache=cache)
    cache.evict(np.array([[4], [1]]))
    visible[300:, 32:64] = visible[300:, 128:160] = False
    found = rig.attend(tokens.cut(300, 380), 1, cache)
    expected = oracle(tokens, visible)
    if cache_format:
        rig.attend(tokens, cache=(whole := rig.new_cache()))
        expected, _ = sealed_oracle(tokens, *decoded(rig, whole, cache_format), visible)
    assert_close(found, expected[300:])


def test_a_budget_that_is_never_reached_changes_no_bit_and_one_that_is_changes_the_answer(load):
    asked = request(random_ids(200), 100)
    plain, evicting = (result(*run(load(**options).batcher, asked))[0] for options in ({}, {"kv_budget": 224}))
    assert evicting[:57] == plain[:57]  # the 57th token is the last to see all 256
    assert evicting[57] != plain[57]


def test_sliding_layers_lose_nothing(load):
    asked = request(random_ids(300), 200)
    assert result(*run(load("mistral", kv_budget=192).batcher, asked)) == result(*run(load("mistral").batcher, asked))


@pytest.mark.parametrize("kv", ["16bit", "u4"])
def test_generation_runs_on_in_a_pool_that_only_the_prompt_and_the_budget_fit(load, kv):
    large = load(kv=kv, kv_budget=192).batcher
    small = load(kv=kv, kv_budget=192, kv_pool_mb=megabytes(large, 256)).batcher
    [sequence] = run(small, asked := request(random_ids(256), 700))
    assert (sequence.generated, small.preemptions) == (700, 0)
    assert result(sequence) == result(*run(large, asked))
    with pytest.raises(InputError, match="the prompt has 257 tokens, but the context holds 256"):
        small.add(request(random_ids(257)))


@pytest.mark.parametrize(
    "options",
    [{}, {"kv": "u8", "family": "gpt_oss"}, {"sparse_prefill": 0.6}],
    ids=["plain", "u8-sinks-window", "sparse"],
)
def test_preemption_replays_the_same_evictions_and_shared_blocks_stay_intact(load, options):
    stem, options = random_ids(420), options | {"kv_budget": 192}
    requests = [request(stem[:length], 110, seed=length) for length in (420, 130, 259, 420)]
    plain = load(prefix_cache_mb=0, threads=1, **options).batcher
    expected = [result(*run(plain, each)) for each in requests]
    batcher = load(**options).batcher
    sequences, random = [batcher.add(each) for each in requests], np.random.RandomState(0)
    while batcher.is_busy:
        batcher.step()
        if batcher.running and random.rand() < 0.04:
            batcher.make_room(batcher.forward.pool.pages)
    assert batcher.preemptions > 8
    assert [result(sequence) for sequence in sequences] == expected
    again = run(batcher, *requests)
    assert [result(sequence) for sequence in run(batcher, *requests)] == [result(each) for each in again] == expected
    assert pages_in_use(batcher.forward) == batcher.prefix_cache.pages


def test_a_prefix_hit_stops_before_the_scoring_window(load):
    batcher, asked = load(kv_budget=192).batcher, request(random_ids(259), 40)
    first, second = run(batcher, asked) + run(batcher, asked)
    assert (first.cached_tokens, second.cached_tokens) == (0, 224)
    assert result(first) == result(second)


def test_the_batch_check_scores_nothing_twice(load):
    asked = [request(random_ids(length), 40) for length in (250, 210)]
    checked, plain = (run(load(kv_budget=192, check=check).batcher, *asked) for check in (True, False))
    assert list(map(result, checked)) == list(map(result, plain))


def test_speculation_is_off(load):
    assert load().batcher.speculator
    assert not load(kv_budget=192).batcher.speculator


def test_a_budget_below_what_is_always_kept_is_refused(load, tmp_path):
    with pytest.raises(InputError, match=r"kv_budget: .* 192"):
        load(kv_budget=191)
    with pytest.raises(InputError, match="at least the model's sliding window of 300"):
        Engine.load(write_checkpoint(tmp_path, "mistral", sliding_window=300), backend="cpu", kv_budget=256)
