"""Thousands of mixed requests to forward-serve, a third of them aborted and some malformed. Nothing may leak."""

import argparse
import contextlib
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from npu_forward.progress import track
from tests.support.server import Server, serving, wait_until

CLIENTS, STAGES = 12, 5
MAX_GROWTH_MB = 20  # from the second stage to the last
_WORDS = ["the", "sky", "is", "blue", "ŵ🦭", "<|im_end|>", "\n", "because", "light", "scatters"]
_MALFORMED = [b"", b"{", b"[1]", b"\xff", {"messages": 3}, {"messages": [], "n": 99}, {"prompt": [10**9]}]


class Reading(NamedTuple):
    megabytes: tuple[float, ...]  # of the HTTP process and the engine
    descriptors: tuple[int, ...]
    lost_pages: int


def random_request(chance: random.Random) -> tuple[str, dict | bytes]:
    text = "Please answer. " * chance.choice([0, 12]) + " ".join(chance.choices(_WORDS, k=chance.randint(1, 12)))
    body = {"max_tokens": chance.randint(1, 12), "stream": chance.random() < 0.5, "seed": chance.randrange(99)}
    body |= chance.choice([{}, {}, {"n": 2}, {"stop": ["e", "th"]}, {"temperature": 0}, {"top_p": 0.5}])
    schema = {"type": "object", "properties": {f"key{chance.randrange(99)}": {"type": "integer"}}}
    by_schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    if chance.random() < 0.1:
        return chance.choice(["/v1/completions", "/v1/chat/completions"]), chance.choice(_MALFORMED)
    if chance.random() < 0.3:
        return "/v1/completions", body | {"prompt": text} | chance.choice([{}, {"logprobs": 2, "echo": True}])
    extra = chance.choice([{}, {}, {"logprobs": True}, by_schema])
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]} | extra


def one_request(server: Server, seed: int) -> str:
    chance = random.Random(seed)
    path, body = random_request(chance)
    if seed % 3:
        status, reply = server.fetch(path, body)
        return "broken stream" if isinstance(reply, str) and not reply.endswith("data: [DONE]\n\n") else str(status)
    endless = body | {"max_tokens": None, "ignore_eos": True} if isinstance(body, dict) else body
    headers = {"Content-Length": "99999"} if chance.random() < 0.1 else {}  # leaves in the middle of its body
    with contextlib.closing(server.send(path, endless, headers)):
        time.sleep(chance.choice([0, 0.005, 0.05, 0.2]))
    return "aborted"


def has_only_its_engine(server: psutil.Process) -> bool:
    """The schema of a request that was aborted may still be on trial, in a process with pipes of its own."""
    for _ in range(10):
        if len(server.children()) > 1:
            return False
        time.sleep(0.02)
    return True


def read_at_rest(server: Server) -> Reading:
    processes = psutil.Process(server.process.pid), server.engine
    wait_until(lambda: len(processes[0].net_connections()) == 1)
    wait_until(lambda: has_only_its_engine(processes[0]))
    status = server.wait_for(running=0, waiting=0)
    wait_until(lambda: len(processes[0].net_connections()) == 1)
    megabytes = tuple(process.memory_info().rss / 2**20 for process in processes)
    descriptors = tuple(process.num_fds() for process in processes)
    return Reading(megabytes, descriptors, status["used_pages"] - status["cached_pages"])


def soak(server: Server, requests: int) -> tuple[Counter[str], list[Reading]]:
    """How the requests ended, and a reading after each stage."""
    outcomes, readings = Counter(), []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for stage in track(range(STAGES), "soaking"):
            outcomes.update(clients.map(lambda seed: one_request(server, seed), range(stage, requests, STAGES)))
            readings.append(read_at_rest(server))
    for status in ("500", "503"):  # of aborted requests too
        outcomes.update({status: int(server.metric("http_requests_total", status=status))})
    return +outcomes, readings


def faults(outcomes: Counter[str], readings: list[Reading]) -> list[str]:
    found = [f"{count} ended as {name}" for name, count in outcomes.items() if name not in ("200", "400", "aborted")]
    if any(reading.lost_pages for reading in readings):
        found.append("KV pages were not returned")
    if readings[-1].descriptors != readings[0].descriptors:
        found.append("descriptors were not returned")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--kv-pool-mb", default="32", help="small, so that every page is used many times")
    given = parser.parse_args()
    with serving(given.model, "--kv-pool-mb", given.kv_pool_mb) as server:
        outcomes, readings = soak(server, given.requests)
        print(dict(outcomes), f"with {server.status()['preemptions']} preemptions")
    for megabytes, descriptors, lost_pages in readings:
        print("HTTP {:.0f} MB, engine {:.0f} MB;".format(*megabytes), f"descriptors {descriptors}; lost {lost_pages}")
    found = faults(outcomes, readings)
    if (growth := sum(readings[-1].megabytes) - sum(readings[1].megabytes)) > MAX_GROWTH_MB:
        found.append(f"memory grew by {growth:.0f} MB")
    sys.exit("; ".join(found) or None)


if __name__ == "__main__":
    main()
