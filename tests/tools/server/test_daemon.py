import contextlib
import json
import os
import shutil
import signal
import textwrap

import openai
import psutil
import pytest

from benchmarks.soak import faults, soak
from npu_forward.runtime.importing.importer import import_model
from tests.support.server import TIMEOUT, serving, wait_until
from tests.support.tiny import random_ids, write_checkpoint

pytestmark = pytest.mark.slow
ENDLESS = {"prompt": "a", "ignore_eos": True}


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_dead_engine_fails_its_requests_and_is_restarted(babbler):
    with serving(babbler, "--log-format", "json") as server:
        before = server.complete(max_tokens=9).choices
        waiting, stream = server.send("/v1/completions", ENDLESS), server.complete(stream=True, extra_body=ENDLESS)
        server.wait_for(running=2)
        server.engine.kill()
        assert waiting.getresponse().status == 503
        with pytest.raises(openai.APIError, match="restarted"):
            list(stream)
        assert server.fetch("/health")[0] == server.fetch("/v1/completions", ENDLESS)[0] == 503
        wait_until(lambda: server.fetch("/health")[0] == 200)
        assert server.complete(max_tokens=9).choices == before and server.metric("engine_restarts_total") == 1
        assert any("died" in json.loads(line)["event"] for line in server.log.splitlines())


def test_a_stopped_engine_is_noticed_reported_and_restarted(babbler):
    with serving(babbler) as server:
        stopped = server.engine
        stopped.suspend()
        assert server.fetch("/v1/completions", ENDLESS)[0] == server.fetch("/health")[0] == 503
        wait_until(lambda: has_ended(stopped) and psutil.Process(server.process.pid).children())[0].suspend()
        wait_until(lambda: "running again" in server.log)
        assert "has not answered" in server.log and has_ended(stopped)
        assert server.complete(max_tokens=2).choices


def test_a_restart_finds_its_pack_gone_or_replaced(tmp_path):
    def import_with(context):
        source = write_checkpoint(tmp_path / str(context), max_position_embeddings=context)
        return import_model(source, output=tmp_path / "pack")

    with serving(pack := import_with(64)) as server:
        shutil.rmtree(pack)
        server.engine.kill()
        wait_until(lambda: "cannot restart" in server.log)
        status, body = server.fetch("/v1/completions", ENDLESS)
        assert status == 503 and str(pack) in body["error"]["message"]
        import_with(128)
        wait_until(lambda: server.fetch("/health")[0] == 200)
        assert (
            server.complete(random_ids(100), extra_body={"ignore_eos": True, "max_tokens": 99}).usage.total_tokens
            == 128
        )


def test_the_engine_never_outlives_the_server_even_when_it_hangs(babbler):
    with serving(babbler) as server:
        engine = server.engine
        engine.suspend()
        server.process.kill()
        wait_until(lambda: has_ended(engine))


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_lets_running_requests_finish(babbler, ending, status):
    with serving(babbler, "--drain-seconds", TIMEOUT) as server:
        engine = server.engine
        engine.suspend()
        stream = server.complete(max_tokens=50, stream=True, extra_body=ENDLESS)
        server.process.send_signal(ending)
        wait_until(lambda: "stopping" in server.log)
        engine.resume()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(TIMEOUT) == status and has_ended(engine) and "Traceback" not in server.log


def test_a_drain_has_an_end(babbler):
    with serving(babbler, "--drain-seconds", 0.2) as server:
        waiting = server.send("/v1/completions", ENDLESS)
        server.wait_for(running=1)
        server.process.terminate()
        assert waiting.getresponse().status == 503 and server.process.wait(TIMEOUT) == 0


def test_a_request_whose_client_leaves_the_queue_is_never_run(babbler):
    with serving(babbler, "--kv-pool-mb", 1, "--prefix-cache-mb", 0) as server:
        whole_pool = {"prompt": random_ids(server.fetch("/v1/scheduler")[1]["context"] - 20), "ignore_eos": True}
        with contextlib.closing(server.send("/v1/completions", whole_pool | {"prompt": [whole_pool["prompt"]] * 250})):
            wait_until(lambda: server.status()["waiting"] > 0)
        status = server.wait_for(running=0, waiting=0, used_pages=0)
        assert status["generated_tokens"] < 250 * 20


def test_a_batch_check_mismatch_fails_only_its_request(babbler, tmp_path):
    fault = """
        import sys
        if "npu_forward.tools.server.engine.process" in sys.orig_argv:
            from npu_forward.runtime.models.decoder.forward import ForwardPass
            sound = ForwardPass.run

            def run(self, chunks):
                logits = sound(self, chunks)
                if list(chunks[0].tokens) == [13] * 5:
                    logits[-1] += 1
                return logits

            ForwardPass.run = run
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(fault))
    with serving(babbler, NPU_BATCH_CHECK="1", PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}") as server:
        with pytest.raises(openai.InternalServerError, match="NPU_BATCH_CHECK"):
            server.complete([13] * 5)
        assert "identical=4 differing=1" in server.log and server.metric("batch_check_mismatches_total") == 1
        assert server.complete([12] * 5, max_tokens=2).choices


def test_a_soak_leaks_nothing(checkpoint):
    with serving(checkpoint(), "--kv-pool-mb", 1, "--threads", 1) as server:
        outcomes, readings = soak(server, 2000)
        assert faults(outcomes, readings) == [] and "error" not in server.log
    assert outcomes["200"] > 1100 and outcomes["400"] > 50 and outcomes["aborted"] == 667


def test_prompt_logprobs_under_sparse_prefill_are_a_400(checkpoint):
    with serving(checkpoint(), "--sparse-prefill", 0.9) as server:
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match="prompt logprobs"):
                server.complete(echo=True, logprobs=1, stream=stream)
        assert server.complete(max_tokens=2).choices
