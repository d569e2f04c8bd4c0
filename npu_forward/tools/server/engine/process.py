"""The engine process. It has the interpreter to itself, because any busy thread beside the passes slows them."""

import ctypes
import signal
import sys
from multiprocessing.connection import Connection

from npu_forward.errors import ForwardError
from npu_forward.runtime.importing.importer import open_pack
from npu_forward.runtime.models.kinds import kind_of
from npu_forward.runtime.tasks import Task
from npu_forward.tools.command import configure_logs
from npu_forward.tools.server.engine.messages import Load, LoadFailed
from npu_forward.tools.server.engine.speech_worker import SpeechWorker
from npu_forward.tools.server.engine.text_worker import TextWorker

_PR_SET_PDEATHSIG = 1
_WORKERS: dict[Task, type[TextWorker | SpeechWorker]] = {Task.GENERATE: TextWorker, Task.TRANSCRIBE: SpeechWorker}


def _serve(connection: Connection) -> None:
    load: Load = connection.recv()
    configure_logs(load.log_format)
    try:
        pack = open_pack(load.model, load.options.weights)
        worker = _WORKERS[kind_of(pack.manifest.config).task](pack, load.options, connection)
    except (ForwardError, OSError, MemoryError) as error:
        connection.send(LoadFailed(str(error) or "out of memory"))
        return
    worker.run()


def main() -> None:
    if sys.platform == "linux":  # even in the middle of a launch that hangs
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it logs to the terminal from outside the foreground group
    try:
        _serve(Connection(int(sys.argv[1])))
    except (ConnectionError, EOFError):  # the server has gone
        sys.exit(0)


if __name__ == "__main__":
    main()
