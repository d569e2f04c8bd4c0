"""The server's life: listen, start the engine, serve, and drain."""

import asyncio
import gc
import signal
import socket

import uvicorn

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.paths import user_path
from npu_forward.runtime.options import LoadOptions
from npu_forward.tools.server.engine.messages import Load
from npu_forward.tools.server.engine.supervisor import Supervisor
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.http.connections import LoopErrors, guarded_protocol
from npu_forward.tools.server.http.guard import is_loopback
from npu_forward.tools.server.options import API_KEY_VARIABLE, IDLE_SECONDS, STALL_SECONDS, ServeOptions

_GRACE_SECONDS = 2  # for the replies that say the drain is over


def _listen(options: ServeOptions) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        if not (is_loopback(str(address[0])) or options.api_key or options.no_api_key):
            raise InputError(
                f"other machines can reach {options.host}; set {API_KEY_VARIABLE} or --api-key, or pass --no-api-key"
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {options.host} port {options.port}: {error}; see --host, --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit both
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Supervisor, greeting: str, drain_seconds: float) -> None:
        super().__init__(config)
        self._engine, self._greeting, self._drain_seconds = engine, greeting, drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()
        logger().info(self._greeting)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger().info(f"stopping; running requests have {self._drain_seconds:g} s to finish")
        too_late = RequestError(503, "the server is shutting down", "shutting_down")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._engine.fail_all, too_late)
        await super().shutdown(sockets)


async def _serve(name: str, load: Load, listener: socket.socket, options: ServeOptions) -> None:
    asyncio.get_running_loop().set_exception_handler(LoopErrors())
    engine = Supervisor(load)  # it loads while this process does its slow imports
    upkeep = None
    signals: list[int] = []
    try:
        from npu_forward.tools.server.app import create_app
        from npu_forward.tools.server.service import Service

        await engine.wait_until_ready()
        service = Service(name, engine, options)
        upkeep = asyncio.create_task(engine.keep_alive())
        address, port = listener.getsockname()[:2]
        config = uvicorn.Config(
            create_app(service, options, is_loopback(address)),
            http=guarded_protocol(),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=int(options.drain_seconds) + _GRACE_SECONDS,
        )
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        # Uvicorn raises the signal again once it has drained. It must not end this process before the engine's.
        for ending in (signal.SIGTERM, signal.SIGINT):
            signal.signal(ending, lambda number, _: signals.append(number))
        await _Server(config, engine, f"{name} ready on {url}", options.drain_seconds).serve([listener])
    finally:
        if upkeep:
            upkeep.cancel()
        await engine.stop()
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


def run_daemon(model: str, options: ServeOptions, loading: LoadOptions, log_format: str) -> None:
    if options.api_key and options.no_api_key:
        raise InputError(f"--no-api-key cannot go with a key, from --api-key or {API_KEY_VARIABLE}")
    if "*" in options.allow_origin and not options.api_key:
        raise InputError(
            f"--allow-origin '*' would let every web page that you visit use the model; set {API_KEY_VARIABLE} too"
        )
    path = user_path(model)
    name = options.alias or (path.absolute().name if path.exists() else model)
    with _listen(options) as listener:
        asyncio.run(_serve(name, Load(model, loading, log_format), listener, options))
