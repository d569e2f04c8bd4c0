import contextlib
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.server import serving, wait_until
from tests.support.tiny import random_ids

ENDLESS = {"prompt": "a", "ignore_eos": True}
LONG_PREFILL = {"prompt": random_ids(250_000), "max_tokens": 1}


def test_sixteen_clients_get_what_each_would_get_alone(babbler):
    shared = random_ids(200)
    requests = [
        {
            "prompt": shared[: 40 * (index % 6)] + random_ids(5 + 7 * index, seed=index + 1),
            "max_tokens": 100 + 5 * index,
            "logprobs": 2,
            "temperature": index % 2,
            "seed": index,
            "stream": index % 3 == 0,
            "extra_body": {"ignore_eos": True},
        }
        for index in range(16)
    ]

    def answer(server, request, delay=0):
        time.sleep(delay)
        reply = server.complete(**request)
        choices = [chunk.choices[0] for chunk in reply] if request["stream"] else reply.choices
        scores = [each for choice in choices for each in choice.logprobs.top_logprobs]
        return "".join(choice.text for choice in choices), scores

    with serving(babbler, "--prefix-cache-mb", 0, "--speculate", "off", "--threads", 1) as plain:
        alone = [answer(plain, request) for request in requests]
        assert plain.status()["cached_tokens"] == 0
        pool_mb = 60 * plain.status()["page_bytes"] / 2**20
    with serving(babbler, "--kv-pool-mb", pool_mb) as crowded, ThreadPoolExecutor(16) as clients:
        assert "the context is cut to" in crowded.log
        for cache in ("cold", "hot"):
            delays = random.Random(cache).choices(range(30), k=16)
            assert list(clients.map(answer, [crowded] * 16, requests, [delay / 1e3 for delay in delays])) == alone
        status = crowded.wait_for(running=0)
        assert status["preemptions"] > 0 and status["cached_tokens"] > 0
        assert status["used_pages"] == status["cached_pages"]


def test_a_second_turn_reuses_the_first_and_is_counted(server):
    prompt, before = random_ids(500, seed=99), server.metric("prefix_cache_hit_tokens_total")
    first, again = (server.complete(prompt, max_tokens=8, logprobs=1) for _ in range(2))
    cached = again.usage.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens_details.cached_tokens == 0 and 436 <= cached < 500
    assert first.choices == again.choices
    assert server.metric("prefix_cache_hit_tokens_total") - before == cached
    assert server.metric("launches_total", route="cpu") > 0 and server.metric("time_to_first_token_seconds_count") >= 2


def test_costs_are_reported_by_route(reciter):
    reciter.chat()
    costs = [cost for shape in reciter.fetch("/v1/scheduler")[1]["shapes"] for cost in shape["costs"]]
    milliseconds = sum(cost["ms"] for cost in costs if cost["route"] == "emulate/16")
    assert reciter.metric("launch_cost_seconds", route="emulate/16") == pytest.approx(milliseconds / 1e3) != 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [LONG_PREFILL, ENDLESS], ids=["prefill", "decode"])
def test_hanging_up_stops_the_work_and_returns_blocks_and_sockets(server, body, stream):
    server.wait_for(running=0)
    with contextlib.closing(server.send("/v1/completions", body | {"stream": stream})) as connection:
        port = connection.sock.getsockname()[1]
        server.wait_for(running=1)
        prompts_read = server.status()["prompt_tokens"]
    status = server.wait_for(running=0)
    assert status["used_pages"] == status["cached_pages"] and status["prompt_tokens"] - prompts_read <= 1
    assert status["generated_tokens"] < 200_000
    process = psutil.Process(server.process.pid)
    wait_until(lambda: all(each.raddr[1:] != (port,) for each in process.net_connections()))


def test_a_long_prefill_is_not_silent_and_holds_up_nobody(server):
    with contextlib.closing(server.send("/v1/completions", LONG_PREFILL | {"stream": True})) as connection:
        response = connection.getresponse()
        assert response.status == 200 and server.fetch("/health") == (200, {"status": "ok"})
        assert server.complete(max_tokens=3, extra_body={"ignore_eos": True}).usage.completion_tokens == 3
        assert response.readline() == b": keep-alive\n"
    server.wait_for(running=0)


def test_a_client_that_stops_reading_holds_up_nobody(server):
    before = server.wait_for(running=0)["generated_tokens"]
    wordy = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20, "n": 16}
    wordy |= {"max_tokens": 400, "ignore_eos": True, "stream": True}  # 10 MB, which is more than sockets hold
    with contextlib.closing(server.send("/v1/chat/completions", wordy)) as stalled:
        stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        server.wait_for(generated_tokens=before + 16 * 400, running=0)
        assert list(server.complete(max_tokens=3, stream=True))[-1].choices[0].finish_reason
