import contextlib
import socket

import openai
import pytest

from tests.support.commands import run_tool
from tests.support.server import serving

SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer é"])
def test_the_key_guards_all_but_health_and_the_page(locked, authorization):
    def status(path, body=None):
        return locked.fetch(path, body, {"Authorization": authorization})[0]

    assert {status(path) for path in ("/v1/models", "/metrics", "/v1/scheduler", "/v2")} == {401}
    assert {status(f"/v1/{path}", SHORT) for path in ("completions", "chat/completions", "audio/transcriptions")} == {
        401
    }
    assert {status(path) for path in ("/health", "/", "/page.js")} == {200}


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:{port}", 200),
        ("Host", "[::1]:{port}", 200),
        ("Host", "proxy.test", 200),
        ("Host", "rebound.test:{port}", 403),
        ("Host", "127.0.0.1.rebound.test", 403),
        ("Host", "localhost@rebound.test", 403),
        ("Origin", "http://127.0.0.1:{port}", 200),
        ("Origin", "http://localhost:3000", 200),
        ("Origin", "http://localhost:3001", 403),
        ("Origin", "http://elsewhere.test:{port}", 403),
        ("Origin", "null", 403),
    ],
)
def test_host_and_origin_are_checked(locked, header, value, status):
    assert locked.fetch("/v1/completions", SHORT, {header: value.format(port=locked.port)})[0] == status


def test_only_an_allowed_origin_passes_a_preflight(locked):
    def allowed(origin):
        with contextlib.closing(locked.send("/health")) as connection:
            connection.getresponse().read()
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            connection.request("OPTIONS", "/v1/completions", headers=headers)
            return connection.getresponse().getheader("Access-Control-Allow-Origin")

    assert (allowed("http://localhost:3000"), allowed("http://elsewhere.test")) == ("http://localhost:3000", None)


def test_a_large_body_is_refused_declared_or_not(server):
    assert server.fetch("/v1/completions", b"", {"Content-Length": str(1 << 40)})[0] == 413
    assert server.fetch("/v1/completions", (b" " * (1 << 20) for _ in range(9)))[0] == 413


def test_a_full_queue_is_a_429_until_there_is_room(server):
    endless = {"prompt": ["a"] * 20, "ignore_eos": True}
    with contextlib.closing(server.send("/v1/completions", endless)):
        server.wait_for(running=20)
        with pytest.raises(openai.RateLimitError):
            server.complete(max_tokens=1)
    server.wait_for(running=0)
    server.complete(max_tokens=1)


def test_prompts_and_keys_stay_out_of_the_log(locked):
    locked.chat("marmalade", max_tokens=1)
    locked.fetch("/v1/completions?key=marmalade", {"prompt": "marmalade", "n": "marmalade"})
    locked.fetch("/marmalade", SHORT, {"Authorization": "Bearer marmalade"})
    locked.fetch("/health")
    assert "POST /v1/completions 400" in locked.log
    for text in (locked.log, locked.fetch("/metrics")[1], str(locked.engine.environ())):
        assert "marmalade" not in text and "sesame" not in text


def refusal(*arguments):
    done = run_tool("serve", *arguments)
    assert done.returncode != 0 and len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


@pytest.mark.parametrize("key", [[], ["--api-key", ""]])
def test_going_beyond_loopback_needs_a_key(tmp_path, key):
    assert "--no-api-key" in refusal("-m", tmp_path, "--host", "0.0.0.0", "-p", 0, *key)


def test_any_origin_is_allowed_only_with_a_key(checkpoint):
    assert "API_KEY" in refusal("-m", checkpoint(), "-p", 0, "--allow-origin", "*")
    with serving(checkpoint(), "--allow-origin", "*", NPU_FORWARD_API_KEY="sesame") as server:
        with contextlib.closing(server.send("/v1/completions", SHORT, {"Origin": "http://any.test"})) as connection:
            response = connection.getresponse()
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, "*")


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal("-m", tmp_path, "-p", taken.getsockname()[1])


def test_a_model_that_does_not_load_is_one_line(tmp_path):
    assert "config.json" in refusal("-m", tmp_path, "-p", 0)
