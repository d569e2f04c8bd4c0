"""The ASGI application: the routes, and what happens around every request."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from npu_forward.log import logger
from npu_forward.tools.server.dialects import DIALECTS
from npu_forward.tools.server.failures import RequestError, as_request_error
from npu_forward.tools.server.http.dialect import Dialect
from npu_forward.tools.server.http.guard import Guard
from npu_forward.tools.server.http.replies import TextEndpoint, error_response
from npu_forward.tools.server.options import ServeOptions
from npu_forward.tools.server.service import Service

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self';"
    " img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (files("npu_forward.tools.server") / "page" / name).read_bytes()

    async def endpoint(_: Request) -> Response:
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    return endpoint


def _own_routes(service: Service) -> list[Route]:
    async def health(_: Request) -> Response:
        if service.supervisor.is_up:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "restarting"}, 503)

    async def metrics(_: Request) -> Response:
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def scheduler(_: Request) -> Response:
        engine = asdict(service.supervisor.status)
        launcher, engine["is_up"] = engine.pop("launcher"), service.supervisor.is_up
        model = {"model": service.name, "context": service.context or 0}
        return JSONResponse(model | launcher | {"engine": engine})

    pages = [Route(path, _page_file(*file)) for path, file in _PAGE_FILES.items()]
    return [Route("/health", health), Route("/metrics", metrics), Route("/v1/scheduler", scheduler), *pages]


class _Front:
    """Guards the routes, gives every failure the API's shape, and counts and logs requests."""

    def __init__(self, service: Service, guard: Guard) -> None:
        routes = _own_routes(service)
        self._dialects: dict[str, Dialect] = {}  # by the path of a route
        for dialect in DIALECTS:
            its_routes = dialect.other_routes(service)
            for path, new_reply in dialect.replies.items():
                its_routes.append(Route(path, TextEndpoint(service, dialect, new_reply), methods=["POST"]))
            routes += its_routes
            self._dialects |= dict.fromkeys((route.path for route in its_routes), dialect)
        self._routes, self._router = routes, Router(routes, redirect_slashes=False)
        self._service, self._guard = service, guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 0
        # A stray path may hold anything, so the log and the metrics get only a route's own.
        path = next((route.path for route in self._routes if route.path_regex.match(scope["path"])), "other")
        dialect, headers = self._dialects.get(path, DIALECTS[0]), Headers(scope=scope)

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._guard.check(scope["path"], headers, dialect.key_of(headers))
            await self._router({**scope, "app": self}, receive, send_noting_status)  # with an app, it raises its 404s
        except Exception as error:
            if isinstance(error, HTTPException):
                failure = RequestError(error.status_code, error.detail)
            else:
                failure = as_request_error(error)
            if not status:
                await error_response(dialect, failure)(scope, receive, send)
            status = failure.status
        self._service.metrics.requests.labels(path, status).inc()
        if scope["method"] == "POST":
            logger().info(f"POST {path} {status} in {(time.perf_counter() - started) * 1e3:.0f} ms")


def create_app(service: Service, options: ServeOptions, on_loopback: bool) -> ASGIApp:
    guard = Guard(options, on_loopback, public_paths={"/health", *_PAGE_FILES})
    app = _Front(service, guard)
    return CORSMiddleware(app, sorted(guard.origins), ["GET", "POST"], ["*"]) if guard.origins else app
