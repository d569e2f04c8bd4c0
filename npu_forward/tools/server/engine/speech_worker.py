"""The engine process's loop for a speech model: one transcription at a time, in order of arrival."""

import io
from typing import TYPE_CHECKING, Any

from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.options import LoadOptions
from npu_forward.tools.server.engine.messages import Cancel, Ready, Report, Status, Transcribe
from npu_forward.tools.server.failures import as_request_error, hung_up
from npu_forward.tools.server.options import MAX_AUDIO_SECONDS

if TYPE_CHECKING:
    from npu_forward.tools.server.engine.process import Channel


class SpeechWorker:
    def __init__(self, pack: Pack, options: LoadOptions, channel: "Channel") -> None:
        from npu_forward.runtime.transcriber import Transcriber

        self._transcriber, self._channel = Transcriber(pack, options), channel
        self._jobs: dict[int, Transcribe] = {}  # the first one is running

    def run(self) -> None:
        self._channel.send(Ready(self._transcriber.pack.folder, True, 0, 0, self._status()))
        while True:
            self._listen(0 if self._jobs else None)
            if self._jobs:
                number = next(iter(self._jobs))
                result = self._transcribe(number, self._jobs[number])
                self._jobs.pop(number, None)
                self._channel.send(Report({number: result}, self._status()))

    def _listen(self, timeout: float | None) -> None:
        for message in self._channel.receive(timeout):
            if isinstance(message, Cancel):
                self._jobs = {number: job for number, job in self._jobs.items() if number not in message.jobs}
            else:
                self._jobs |= message.jobs
            self._channel.send(Report({}, self._status()))

    def _transcribe(self, number: int, job: Transcribe) -> Any:
        def check_wanted(*_: float) -> None:
            self._listen(0)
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
        return Status(self._transcriber.launcher.describe(), running, waiting=len(self._jobs) - running)
