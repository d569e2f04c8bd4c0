"""JSON, server-sent events and errors as OpenAI writes them."""

from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json
from starlette.responses import Response

from npu_forward.tools.server.failures import RequestError

Json = dict[str, Any]
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "2"}}
_LONGEST_MESSAGE = 600  # some messages quote the request


def json_response(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def event(content: Json) -> bytes:
    # Some clients split a stream into lines wherever Unicode allows, so those separators are escaped.
    data = to_json(content)
    if not data.isascii():
        data = to_json(content, ensure_ascii=True)
    return b"data: " + data + b"\n\n"


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {
        "error": {"message": error.message[:_LONGEST_MESSAGE], "type": kind, "param": error.field, "code": error.code}
    }


def error_response(error: RequestError) -> Response:
    return json_response(error_body(error), error.status, _ERROR_HEADERS.get(error.status))


def validated[Body: BaseModel](model: type[Body], fields: Json) -> Body:
    """A null field is a field that was not given."""
    try:
        return model.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        field = ".".join(map(str, problem["loc"]))[:100]
        raise RequestError(400, f"{field}: {problem['msg'].removeprefix('Value error, ')}", field=field) from None


def parsed[Body: BaseModel](model: type[Body], body: bytes) -> Body:
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(400, f"the request's body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError(400, "the request's body must be a JSON object")
    return validated(model, fields)
