"""The engine process. It has the interpreter to itself, because any busy thread beside the passes slows them."""

import ctypes
import select
import signal
import socket
import sys
from typing import Any

from npu_forward.errors import ForwardError
from npu_forward.tools.server.engine.messages import Load, LoadFailed, frame, take_messages

_PR_SET_PDEATHSIG = 1


class Channel:
    """The engine's end of the socket pair."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._received = connection, bytearray()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    def send(self, message: Any) -> None:
        self._connection.sendall(frame(message))

    def receive(self, timeout: float | None) -> list[Any]:
        """The messages that have arrived, which may be none. Ends the process once the server has gone."""
        while self._readable.poll(None if timeout is None else timeout * 1e3):
            if not (data := self._connection.recv(1 << 16)):
                sys.exit(0)
            self._received += data
            timeout = 0
        return take_messages(self._received)


def _serve(channel: Channel) -> None:
    from npu_forward.runtime.importing.importer import open_pack
    from npu_forward.runtime.models.whisper.config import is_speech
    from npu_forward.tools.command import configure_logs
    from npu_forward.tools.server.engine.speech_worker import SpeechWorker
    from npu_forward.tools.server.engine.text_worker import TextWorker

    while not (messages := channel.receive(None)):
        pass
    load: Load = messages[0]
    configure_logs(load.log_format)
    try:
        pack = open_pack(load.model, load.options.weights)
        worker = (SpeechWorker if is_speech(pack.manifest.config) else TextWorker)(pack, load.options, channel)
    except (ForwardError, OSError, MemoryError) as error:
        channel.send(LoadFailed(str(error) or "out of memory"))
        return
    worker.run()


def main() -> None:
    if sys.platform == "linux":  # even in the middle of a launch that hangs
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it logs to the terminal from outside the foreground group
    try:
        _serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
    except ConnectionError:
        sys.exit(0)


if __name__ == "__main__":
    main()
