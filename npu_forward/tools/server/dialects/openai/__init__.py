"""OpenAI's dialect: its requests, replies and errors. Nothing outside this folder knows their shapes."""

from npu_forward.tools.server.dialects.openai.chat import ChatReply
from npu_forward.tools.server.dialects.openai.completions import CompletionReply
from npu_forward.tools.server.dialects.openai.endpoints import other_routes
from npu_forward.tools.server.dialects.openai.wire import bearer_key, error_body, server_sent
from npu_forward.tools.server.http.dialect import Dialect

OPENAI = Dialect(
    replies={"/v1/chat/completions": ChatReply, "/v1/completions": CompletionReply},
    other_routes=other_routes,
    error_body=error_body,
    key_of=bearer_key,
    stream_type="text/event-stream; charset=utf-8",
    keep_alive=b": keep-alive\n\n",
    stream_error=lambda failure: server_sent(error_body(failure)),
)
