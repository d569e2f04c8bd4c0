"""No request within the stated limits harms the others.

The server runs under caps on its memory and its processor time, which the kernel enforces by ending it.
"""

import contextlib
import json
import resource
import socket

import psutil
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from npu_forward.tools.server.options import MAX_BODY_BYTES
from tests.support.chat_models import HERMES
from tests.support.server import serving, wait_until
from tests.support.tiny import random_ids, write_checkpoint

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
MOST_GROWTH = 400 << 20  # bytes, of either process
MOST_SECONDS = 5  # of either process's processor time, for one request


def chain(count, wrap):
    """Definitions, each of which refers to the next."""
    definitions = {f"{index:x}": wrap({"$ref": f"#/$defs/{index + 1:x}"}) for index in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {f"{count:x}": {"type": "null"}}}


def nested(count, wrap):
    schema = {"type": "null"}
    for _ in range(count):
        schema = wrap(schema)
    return schema


def array_of(schema):
    return {"type": "array", "items": schema}


def pattern(text):
    return {"type": "string", "pattern": f"^{text}$"}


WRAPPERS = st.sampled_from(
    [
        array_of,
        lambda schema: {"anyOf": [schema, {"type": "string"}]},
        lambda schema: {"allOf": [schema, {"minLength": 1}]},
        lambda schema: {"type": "object", "properties": {"a": schema}, "required": ["a"]},
    ]
)
COUNTS = st.sampled_from([3, 30, 300, 1300, 30_000])
HUGE = st.sampled_from([10**3, 10**6, 10**9, 10**30])
SCHEMAS = st.one_of(
    st.builds(chain, COUNTS, WRAPPERS),
    st.builds(nested, st.sampled_from([3, 30, 60]), WRAPPERS),
    st.builds(lambda count: chain(count, lambda schema: {"allOf": [schema, schema]}), st.sampled_from([9, 40])),
    st.builds(lambda part, count: pattern(part * count), st.sampled_from(["a?", "(a|b)*", r"\w{9}", ".*a"]), COUNTS),
    st.builds(lambda count: pattern(f"((a{{0,{count}}}){{0,{count}}}){{{count}}}"), HUGE),
    st.builds(lambda count: pattern(f"[ab]*a[ab]{{{count}}}"), COUNTS),
    st.builds(lambda count: {"properties": {f"{index:x}": {} for index in range(count)}}, COUNTS),
    st.builds(lambda count: {"enum": list(range(count))}, COUNTS),
    st.builds(
        lambda kind, keyword, size: {"type": kind, keyword: size},
        st.sampled_from(["array", "string", "integer", "object"]),
        st.sampled_from(["minItems", "maxItems", "minLength", "maxLength", "multipleOf", "maximum", "minProperties"]),
        HUGE,
    ),
)


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def as_tools(schema, count=1):
    parameters = {"type": "object", "properties": {"a": schema}, "$defs": schema.get("$defs", {})}
    functions = [{"name": f"f{index}", "parameters": parameters} for index in range(count)]
    return {"tools": [{"type": "function", "function": each} for each in functions], "tool_choice": "required"}


def filled(field, piece, megabytes):
    """Fields in which `piece` is repeated to about this size."""
    count = min(megabytes << 20, MAX_BODY_BYTES - 4096) // (len(json.dumps(piece, separators=",:")) + 1)
    many = piece * count if isinstance(piece, str) else [piece] * count
    if field in ("content", "tool_calls", "name"):
        return {"messages": [{"role": "assistant", "content": "a", field: many}, *HELLO]}
    return {field: many}


FIELDS = st.sampled_from(["content", "tool_calls", "name", "messages", "tools", "stop", "logit_bias", "metadata"])
PIECES = st.sampled_from(["<|im_end|>", "<tool_call>", "a", " ", "🦭", "\ud83d", {}, [], 0, HELLO[0], {"text": ""}])
REQUESTS = st.one_of(
    SCHEMAS.map(as_format),
    st.builds(as_tools, SCHEMAS, st.sampled_from([1, 2])),
    st.fixed_dictionaries(
        {
            "prompt": st.sampled_from([["a" * 2000] * 4, "a" * 4000, ["a"] * 16, [[1] * 9] * 9999]),
            "n": st.sampled_from([1, 16]),
            "echo": st.booleans(),
            "logprobs": st.sampled_from([None, 0, 20]),
            "stream": st.booleans(),
        }
    ),
    st.builds(filled, FIELDS, PIECES, st.sampled_from([1, 8])),
)


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("capped"), template=HERMES, max_position_embeddings=1 << 13)
    with serving(model, "--backend", "cpu", "--threads", 1) as server:
        server.chat(max_tokens=2, **as_tools({}))
        for process in processes_of(server):
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + MOST_GROWTH,) * 2)
        yield server


def processes_of(server):
    return psutil.Process(server.process.pid), server.engine


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.builds(lambda fields: [fields], REQUESTS))
@example([as_format(chain(1300, array_of))])
@example([as_format(pattern("a?" * 30_000))])
@example([{"prompt": ["a" * 4000] * 4, "n": 16, "echo": True, "logprobs": 20, "stream": True}])
@example([filled("tool_calls", {}, 3)])
@example([filled("content", "<|im_end|>", 8)])
def test_any_shape_of_request_is_answered_or_refused_within_the_caps(capped, wrapped):
    for process in processes_of(capped):
        seconds = int(sum(process.cpu_times()[:2])) + 1 + MOST_SECONDS
        process.rlimit(resource.RLIMIT_CPU, (seconds, resource.RLIM_INFINITY))
    body = json.dumps({"messages": HELLO, "max_tokens": 24, "seed": 1} | wrapped[0], separators=",:")
    status, reply = capped.fetch("/v1/completions" if "prompt" in wrapped[0] else PATH, body.encode())
    assert status in (200, 400, 413), reply
    assert capped.chat(max_tokens=2).choices
    assert capped.metric("engine_restarts_total") == 0


@pytest.mark.parametrize(("requests", "prompts"), [(4, 1), (1, 16)])
def test_requests_for_many_answers_leave_room_for_others(babbler, requests, prompts):
    endless = {"prompt": ["a"] * prompts, "n": 16, "ignore_eos": True, "max_tokens": 200_000}
    with serving(babbler, "--threads", 1) as server, contextlib.ExitStack() as connections:
        for _ in range(requests):
            connections.callback(server.send("/v1/completions", endless).close)
        server.wait_for(running=64)
        assert server.complete(max_tokens=2).choices
        status = server.status()
        assert status["running"] + status["waiting"] == requests * prompts * 16


def test_an_echoed_prompt_is_scored_once_for_all_its_answers(server):
    before = server.metric("launches_total")
    done = server.complete(random_ids(640, seed=7), echo=True, logprobs=1, n=16, max_tokens=1)
    assert len({tuple(choice.logprobs.token_logprobs[:640]) for choice in done.choices}) == 1
    together, before = server.metric("launches_total") - before, server.metric("launches_total")
    server.complete(random_ids(640, seed=8), echo=True, logprobs=1, max_tokens=1)
    assert 0 < together < 4 * (server.metric("launches_total") - before)


def test_idle_connections_cannot_use_up_the_descriptors(babbler):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, usual[1]))
        try:
            server = stack.enter_context(serving(babbler, "--threads", 1))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(300)]
        assert server.complete(max_tokens=2).choices
        assert idle[0].recv(1) == b""
        assert "Traceback" not in server.log


def test_running_out_of_descriptors_is_one_line_in_the_log(babbler):
    with serving(babbler, "--threads", 1) as server:
        process = psutil.Process(server.process.pid)
        process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + 9,) * 2)
        with contextlib.ExitStack() as stack:
            for _ in range(50):
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            wait_until(lambda: "open files" in server.log)
        assert server.fetch("/health")[0] == 200
        assert server.log.count("open files") == 1 and "Traceback" not in server.log


@pytest.mark.slow
def test_a_connection_that_sends_no_request_is_closed(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n")
        assert wait_until(lambda: connection.recv(1) == b"")
