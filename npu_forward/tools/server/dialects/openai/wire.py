"""Server-sent events, errors and keys as OpenAI writes them."""

from starlette.datastructures import Headers

from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.http.json_text import Json, json_line

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_LONGEST_MESSAGE = 600  # some messages quote the request


def server_sent(content: Json) -> bytes:
    return b"data: " + json_line(content) + b"\n\n"


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    message = error.message[:_LONGEST_MESSAGE]
    return {"error": {"message": message, "type": kind, "param": error.field, "code": error.code}}


def bearer_key(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""
