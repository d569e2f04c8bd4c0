"""The engine process's loop for a speech model: one transcription at a time, in order of arrival."""

import io
from multiprocessing.connection import Connection
from typing import Any

from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.options import LoadOptions
from npu_forward.runtime.tasks import Task
from npu_forward.tools.server.engine.messages import Ready, Report, Status, Transcribe, receive_work
from npu_forward.tools.server.failures import as_request_error, hung_up
from npu_forward.tools.server.options import MAX_AUDIO_SECONDS


class SpeechWorker:
    def __init__(self, pack: Pack, options: LoadOptions, connection: Connection) -> None:
        from npu_forward.runtime.transcriber import Transcriber

        self._transcriber, self._connection = Transcriber(pack, options), connection
        self._jobs: dict[int, Transcribe] = {}  # the first one is running

    def run(self) -> None:
        self._connection.send(Ready(self._transcriber.pack.folder, Task.TRANSCRIBE, self._status()))
        while True:
            self._listen(waits=not self._jobs)
            if self._jobs:
                number = next(iter(self._jobs))
                result = self._transcribe(number, self._jobs[number])
                self._jobs.pop(number, None)
                self._connection.send(Report({number: result}, self._status()))

    def _listen(self, waits: bool) -> None:
        for work in receive_work(self._connection, waits):
            self._jobs = {number: job for number, job in self._jobs.items() if number not in work.cancel} | work.start
            self._connection.send(Report({}, self._status()))

    def _transcribe(self, number: int, job: Transcribe) -> Any:
        def check_wanted(*_: float) -> None:
            self._listen(waits=False)
            if number not in self._jobs:
                raise hung_up()

        try:
            return self._transcriber.transcribe(
                io.BytesIO(job.audio), progress=check_wanted, max_seconds=MAX_AUDIO_SECONDS, **job.options
            )
        except Exception as error:
            return as_request_error(error)

    def _status(self) -> Status:
        running = min(len(self._jobs), 1)
        return Status(self._transcriber.lease.describe(), running, waiting=len(self._jobs) - running)
