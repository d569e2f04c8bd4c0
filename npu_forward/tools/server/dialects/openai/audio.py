"""POST /v1/audio/transcriptions and /v1/audio/translations"""

from typing import TYPE_CHECKING, Literal

from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from npu_forward.errors import validated
from npu_forward.runtime.tasks import Task
from npu_forward.tools.server.dialects.openai.fields import Fields
from npu_forward.tools.server.engine.messages import Transcribe
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.http.bodies import limited
from npu_forward.tools.server.http.json_text import Json, json_response
from npu_forward.tools.server.options import MAX_UPLOAD_BYTES
from npu_forward.tools.server.service import Service

if TYPE_CHECKING:
    from npu_forward.runtime.speech.transcript import Transcript

_FORM_BYTES = 64 << 10  # beside the file
_UNSUPPORTED = ("include", "keywords", "known_speaker_names", "known_speaker_references", "languages")


class TranscriptionRequest(Fields):
    unsupported = dict.fromkeys(_UNSUPPORTED, ()) | {"stream": ("false", "False", "0"), "chunking_strategy": ("auto",)}

    language: str | None = None
    prompt: str | None = None
    temperature: float = Field(default=0, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default=["segment"])


async def _read_form(request: Request) -> tuple[bytes, TranscriptionRequest]:
    try:
        form = await limited(request, MAX_UPLOAD_BYTES + _FORM_BYTES).form(max_files=1, max_fields=32)
    except ValueError:
        raise RequestError(400, "the request's body is not a valid multipart form") from None
    try:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise RequestError(400, "file: send the audio as a file in a multipart form", field="file")
        fields: Json = {name.partition("[")[0]: value for name, value in form.items() if value != ""}
        granularities = form.getlist("timestamp_granularities[]") + form.getlist("timestamp_granularities")
        wanted = validated(TranscriptionRequest, fields | {"timestamp_granularities": granularities or None})
        if "word" in granularities and wanted.response_format != "verbose_json":
            message = "timestamp_granularities needs response_format to be verbose_json"
            raise RequestError(400, message, field="timestamp_granularities")
        return await upload.read(), wanted
    finally:
        await form.close()


async def transcribe(service: Service, task: str, request: Request) -> Response:
    service.admit(Task.TRANSCRIBE)
    audio, wanted = await _read_form(request)
    options = wanted.model_dump(include={"language", "prompt", "temperature"})
    options |= {"task": task, "words": "word" in wanted.timestamp_granularities}
    transcript: Transcript = await service.transcribe(Transcribe(audio, options), request.receive)
    if wanted.response_format == "json":
        return json_response({"text": transcript.text})
    if wanted.response_format != "verbose_json":
        return PlainTextResponse(transcript.formatted(wanted.response_format))
    described = transcript.as_json()
    if "segment" not in wanted.timestamp_granularities:
        del described["segments"]
    return json_response(described)
