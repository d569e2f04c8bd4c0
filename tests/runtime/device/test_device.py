"""The models of a process share one device."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from npu_forward import Engine, ForwardError, Transcriber
from npu_forward.runtime.options import MEGABYTE
from tests.support.tiny import random_ids

LONG = {"ignore_eos": True, "temperature": 1, "seed": 1}


def pool_of(engine):
    return engine.batcher.forward.pool


def test_two_engines_and_a_transcriber_have_one_team_and_one_launcher(load, speech_checkpoint):
    first = load(threads=2)
    first.generate([1], max_tokens=2)
    threads = threading.active_count()
    second = load("qwen2", threads=2)
    second.generate([1], max_tokens=2)
    with Transcriber.load(speech_checkpoint, backend="cpu", threads=2) as transcriber:
        leases = [first.runner.lease, second.runner.lease, transcriber.lease]
        assert len({lease.device for lease in leases}) == len({lease.launcher for lease in leases}) == 1
        assert threading.active_count() == threads


def test_closing_one_model_leaves_the_other_running(load):
    first, second = load(), load()
    expected = second.generate([1], max_tokens=9, **LONG).ids
    first.close()
    assert second.generate([1], max_tokens=9, **LONG).ids == expected


def test_a_draft_model_shares_the_pools_limit(load, checkpoint):
    others = set(pool_of(load()).budget.pools)
    engine = load(kv_pool_mb=4, draft=checkpoint("qwen2"))
    pools = set(pool_of(engine).budget.pools) - others
    assert len(pools) == 2
    assert 3 * MEGABYTE < sum(pool.pages * pool.page_bytes for pool in pools) <= 4 * MEGABYTE


def test_engines_that_overrun_the_budget_together_take_turns_with_it(load, monkeypatch):
    engines, prompts = [load(), load("qwen2")], [random_ids(500, seed) for seed in range(3)]

    def answers(engine):
        return [done.ids for done in engine.generate_batch(prompts, max_tokens=200, **LONG)]

    expected = [answers(engine) for engine in engines]
    budget = pool_of(engines[0]).budget
    limit = pool_of(engines[0]).used_bytes // 2  # room for one or two of the six answers
    monkeypatch.setattr(budget, "limit", limit)
    for engine in engines:
        engine.batcher.drop_idle_blocks(1 << 40)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(answers, engines)) == expected
    assert sum(pool_of(engine).used_bytes for engine in engines) <= limit


def test_a_paused_stream_cannot_keep_another_engine_waiting_for_memory(load, monkeypatch):
    holder, other = load(prefix_cache_mb=0), load(prefix_cache_mb=0)
    options = {"max_tokens": 20, "logit_bias": {70: 99}}
    stream = holder.stream(random_ids(600), **options)
    first = next(stream)
    monkeypatch.setattr(pool_of(holder).budget, "limit", pool_of(holder).used_bytes * 3 // 2)
    assert other.generate(random_ids(600), **options).text == first + "".join(stream) == first * 20


def test_the_collector_never_cancels_in_the_middle_of_a_pass(load):
    engine, options = load(), {"max_tokens": 30, "logit_bias": dict.fromkeys(range(64, 90), 20), **LONG}
    expected, usual = engine.generate([1], **options).ids, gc.get_threshold()
    try:
        for allocations in range(5, 200, 7):
            gc.collect(0)
            cycle = [engine.stream([2], **options)]
            next(cycle[0])
            cycle.append(cycle)
            del cycle
            gc.set_threshold(allocations, 1, 1)
            assert engine.generate([1], **options).ids == expected
            gc.set_threshold(*usual)
    finally:
        gc.set_threshold(*usual)
    gc.collect()
    assert not engine.batcher.is_busy


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_generates_gets_an_error_and_can_load_again(load, checkpoint):
    engine, has_turn, may_go = load(), threading.Event(), threading.Event()
    expected = engine.generate([1], max_tokens=3).ids

    def hold_the_turn():
        for _ in engine.logits_by_pass([1, 2]):
            has_turn.set()
            may_go.wait()

    def child_is_right():
        with pytest.raises(ForwardError, match="forked"):
            engine.generate([1])
        return Engine.load(checkpoint(), backend="cpu").generate([1], max_tokens=3).ids == expected

    thread = threading.Thread(target=hold_the_turn)
    thread.start()
    has_turn.wait()
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = 0 if child_is_right() else 1
        finally:
            os._exit(status)
    may_go.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
