"""A real forward-serve process on a free loopback port."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

TIMEOUT = 300


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log_path, key):
        self.process, self._log_path = process, log_path
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        ready = wait_until(lambda: re.search(r"ready on http://\S+:(\d+)", self.log) or process.poll() is not None)
        assert process.poll() is None, self.log
        self.port = int(ready[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=TIMEOUT)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def engine(self):
        children = psutil.Process(self.process.pid).children()
        [child] = [each for each in children if "npu_forward.tools.server.engine.process" in each.cmdline()]
        return child

    def chat(self, content="Hello", **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model="any", messages=messages, **{"temperature": 0} | options)

    def complete(self, prompt="Hello", **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the client calls it legacy
            return self.client.completions.create(model="any", prompt=prompt, **{"temperature": 0} | options)

    def send(self, path, body=None, headers=None):
        """Send a request, and return its open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self._headers | (headers or {}))
        return connection

    def fetch(self, path, body=None, headers=None):
        """The status and the body, decoded if it is JSON."""
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if response.getheader("content-type") == "application/json" else text

    def status(self):
        return self.fetch("/v1/scheduler")[1]["engine"]

    def wait_for(self, **counts):
        return wait_until(lambda: counts.items() <= (status := self.status()).items() and status)

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.fetch("/metrics")[1]) for each in family.samples
        )
        return sum(
            each.value
            for each in samples
            if each.name == f"npu_forward_{name}" and labels.items() <= each.labels.items()
        )


@contextlib.contextmanager
def serving(model, *arguments, **variables):
    command = [sys.executable, "-m", "npu_forward.tools.serve", "-m", model, "-p", "0", *arguments]
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stderr=log, env=os.environ | variables)
        try:
            server = Server(process, Path(log.name), variables.get("NPU_FORWARD_API_KEY"))
            with server.client:
                yield server
        finally:
            process.kill()
            process.wait()
