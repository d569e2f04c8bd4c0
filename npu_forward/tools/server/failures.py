"""Why a request gets no answer."""

import traceback

from npu_forward.errors import ContextOverflowError, ForwardError, InputError
from npu_forward.log import logger


class RequestError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, field: str | None = None) -> None:
        super().__init__(status, message, code, field)  # so that it can be pickled
        self.status, self.message, self.code, self.field = status, message, code, field


def hung_up() -> RequestError:
    return RequestError(499, "the client closed the connection")


def as_request_error(error: Exception) -> RequestError:
    """Logs what is the server's fault. A bug's own message may quote a prompt, so only its place is shown."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InputError):
        is_overflow = isinstance(error, ContextOverflowError)
        return RequestError(400, str(error), "context_length_exceeded" if is_overflow else None, error.field)
    if isinstance(error, ForwardError):
        logger().error(f"a request failed: {error}")
        return RequestError(500, str(error))
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    logger().error(f"a request failed with {type(error).__name__}", at=frames[-6:])
    return RequestError(500, f"internal error ({type(error).__name__}); the server's log says where")
