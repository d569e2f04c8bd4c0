"""The daemon's options, and its fixed limits."""

from pydantic import Field

from npu_forward.runtime.options import Options

API_KEY_VARIABLE = "NPU_FORWARD_API_KEY"

MAX_BODY_BYTES = 8 << 20
MAX_JSON_CONTAINERS, MAX_JSON_VALUES = 1 << 17, 1 << 20  # in a body: each takes far more memory than its text
MAX_UPLOAD_BYTES = 64 << 20
MAX_AUDIO_SECONDS = 4 * 3600
MAX_TRANSCRIPTIONS = 16  # running or waiting; each holds its upload in memory
MAX_CHOICES = 16  # n
MAX_COPIED_LOGPROBS = 1 << 18  # of an echoed prompt, in a request's second and later choices
MAX_PLACES = 64  # one request takes at most this many of the queue's places
MAX_MESSAGES = 4096
MAX_STOPS, MAX_STOP_LENGTH = 256, 256
MAX_TOP_LOGPROBS = 20
HEADER_SECONDS = 20  # that a new connection may take to send a request's headers
IDLE_SECONDS = 75  # between requests: longer than clients keep an idle connection, so that it is they who close it
STALL_SECONDS = 120  # that a client may go without sending its body, or without reading its reply


class ServeOptions(Options):
    host: str = Field(default="127.0.0.1", min_length=1)
    """Address to listen on. Beyond loopback it needs --api-key or --no-api-key."""
    port: int = Field(default=8000, ge=0, le=65535)
    """0 picks a free one."""
    alias: str | None = None
    """The model's name in the API. Default: its id, or the name of its file or folder."""
    api_key: str | None = None
    """Require this bearer token. Other users can see a command line, so prefer the variable."""
    no_api_key: bool = False
    """Let anyone who can reach the address use the model."""
    allow_host: list[str] = Field(default=[])
    """A further Host name to accept on loopback, such as a reverse proxy's."""
    allow_origin: list[str] = Field(default=[])
    """A web origin, such as http://localhost:3000, whose pages may call the API. * needs a key."""
    max_queue: int = Field(default=256, ge=1)
    """Answers that may be running or waiting. Further requests get a 429."""
    drain_seconds: float = Field(default=30, ge=0, le=86_400)
    """How long running requests may go on after SIGTERM."""
