"""POST /v1/chat/completions"""

from collections import Counter
from functools import partial

from npu_forward.runtime.generation.chat.turn import Text, ToolCall
from npu_forward.tools.server.dialects.openai.chat_request import ChatRequest
from npu_forward.tools.server.dialects.openai.reply import Reply
from npu_forward.tools.server.dialects.openai.wire import Json, parsed
from npu_forward.tools.server.failures import RequestError
from npu_forward.tools.server.generation import Event, Generation, Prompt
from npu_forward.tools.server.service import Service

_TEXT_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _message(events: list[Event]) -> Json:
    """Only the fields that these events add to."""
    texts: dict[str, list[str]] = {}
    calls = []
    for news in events:
        for part in news.parts:
            if isinstance(part, Text):
                texts.setdefault(_TEXT_FIELDS[part.kind], []).append(part.text)
            else:
                calls.append(_call(part))
    message: Json = {field: "".join(pieces) for field, pieces in texts.items()}
    return message | {"tool_calls": calls} if calls else message


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: bytes) -> None:
        request = parsed(ChatRequest, body)
        if request.top_logprobs and not request.logprobs:
            raise RequestError(400, "top_logprobs needs logprobs to be true", field="top_logprobs")
        effort = service.chat.effort_variables(request.reasoning_effort) if request.reasoning_effort else {}
        messages = [message.for_template() for message in request.messages]
        turn = service.chat.prepare(messages, request.wishes(), effort | request.chat_template_kwargs)
        limit = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
        generation = Generation(
            [Prompt(service.check_prompt(turn.prompt), partial(turn.new_reader, request.stop), turn.grammar)],
            request.options(max_tokens=limit),
            request.n,
            logprobs=request.top_logprobs if request.logprobs else None,
            is_streamed=request.stream,
        )
        super().__init__(service, request, generation)
        self._streamed_calls: Counter[int] = Counter()  # by choice
        self._opened: set[int] = set()

    def _whole_choice(self, index: int, events: list[Event]) -> Json:
        written = _message(events)
        message = {"role": "assistant", "content": None if "tool_calls" in written else "", "refusal": None} | written
        reason = events[-1].finish_reason
        return {"index": index, "message": message, "logprobs": self._logprobs(events), "finish_reason": reason}

    def _chunk_choices(self, news: Event) -> list[Json]:
        index, delta = news.choice, _message([news])
        for call in delta.get("tool_calls", ()):
            call["index"] = self._streamed_calls[index]
            self._streamed_calls[index] += 1
        logprobs = self._logprobs([news]) if news.scored else None
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": news.finish_reason}
        if index in self._opened:
            return [choice]
        self._opened.add(index)
        opening = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": opening, "logprobs": None, "finish_reason": None}, choice]

    def _logprobs(self, events: list[Event]) -> Json | None:
        if self._generation.logprobs is None:
            return None
        content = [
            self._token(each.token, each.logprobs.chosen)
            | {"top_logprobs": [self._token(*alternative) for alternative in each.logprobs.top]}
            for news in events
            for each in news.scored
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = self._service.tokenizer.token_bytes(token)
        return {"token": data.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(data)}
