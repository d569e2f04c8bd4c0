"""A runtime in a process and an environment of its own, which answers one JSON line with another."""

import json
import os
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self


@dataclass
class WorkerProcess:
    """It lives inside a `with` block."""

    runtime: str
    variant: str
    python: Path | str
    worker: str  # a module of benchmarks.workers
    settings: dict[str, Any]
    variables: dict[str, str] = field(default_factory=dict)

    def __enter__(self) -> Self:
        command = [str(self.python), "-m", f"benchmarks.workers.{self.worker}", json.dumps(self.settings, default=str)]
        pipe, checkout, variables = subprocess.PIPE, Path(__file__).parents[1], os.environ | self.variables
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=checkout, env=variables)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()

    def ask(self, request: Any) -> Any:
        time.sleep(0.03)  # the previous worker's threads stop spinning
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        if not reply:
            raise RuntimeError(f"{self.runtime} ({self.variant}) has died")
        return json.loads(reply)
