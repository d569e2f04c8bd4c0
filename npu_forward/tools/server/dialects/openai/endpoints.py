"""OpenAI's routes that generate no text."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from npu_forward.tools.server.dialects.openai.audio import transcribe
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.http.json_text import Json, json_response
from npu_forward.tools.server.service import Service


def _model(service: Service) -> Json:
    context = {"max_model_len": service.context} if service.context else {}
    return {"id": service.name, "object": "model", "created": service.started, "owned_by": "npu-forward"} | context


async def _list_models(service: Service, _: Request) -> Response:
    return json_response({"object": "list", "data": [_model(service)]})


async def _show_model(service: Service, request: Request) -> Response:
    if request.path_params["name"] != service.name:
        raise RequestError(404, f"this server has only the model {service.name}", "model_not_found", "model")
    return json_response(_model(service))


def other_routes(service: Service) -> list[Route]:
    return [
        Route("/v1/audio/transcriptions", partial(transcribe, service, "transcribe"), methods=["POST"]),
        Route("/v1/audio/translations", partial(transcribe, service, "translate"), methods=["POST"]),
        Route("/v1/models", partial(_list_models, service)),
        Route("/v1/models/{name:path}", partial(_show_model, service)),
    ]
