"""JSON in and out."""

from typing import Any

import numpy as np
from pydantic_core import to_json
from starlette.responses import Response

from npu_forward.runtime.text.json_reading import read_json
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.options import MAX_JSON_CONTAINERS, MAX_JSON_VALUES

type Json = dict[str, Any]


def read_json_object(body: bytes) -> Json:
    body = body.removeprefix(b"\xef\xbb\xbf")
    _check_counts(body)
    try:
        fields = read_json(body)
    except ValueError as error:
        raise RequestError(400, f"the request's body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError(400, "the request's body must be a JSON object")
    return fields


def _check_counts(body: bytes) -> None:
    """Before the body is parsed, which would take a hundred times its size and hold up every stream meanwhile."""
    if len(body) <= MAX_JSON_CONTAINERS:
        return
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_in_a_string = np.logical_xor.accumulate(text == ord('"'))
    structure = text[~is_in_a_string].tobytes()
    if structure.count(b"{") + structure.count(b"[") > MAX_JSON_CONTAINERS:
        raise RequestError(413, f"the request has over {MAX_JSON_CONTAINERS} objects and arrays", "request_too_large")
    if structure.count(b",") > MAX_JSON_VALUES:
        raise RequestError(413, f"the request has over {MAX_JSON_VALUES} values", "request_too_large")


def json_response(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def json_line(content: Json) -> bytes:
    """Some clients split a stream into lines wherever Unicode allows, so those separators are escaped."""
    return to_json(content, ensure_ascii=True)
