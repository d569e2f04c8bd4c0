"""POST /v1/chat/completions"""

import json
from collections import Counter

from npu_forward.errors import validated
from npu_forward.runtime.generation.events import Event, ToolCall, calls_of, text_of
from npu_forward.tools.server.dialects.openai.chat_request import ChatRequest, with_other_servers_names
from npu_forward.tools.server.dialects.openai.fields import in_our_terms
from npu_forward.tools.server.dialects.openai.reply import ChoicesReply
from npu_forward.tools.server.http.json_text import Json
from npu_forward.tools.server.service import Service


def _call(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _message(events: list[Event]) -> Json:
    """Only the fields that these events add to."""
    fields = {
        "content": text_of(events),
        "reasoning_content": text_of(events, "reasoning"),
        "tool_calls": [_call(call) for call in calls_of(events)],
    }
    return {name: value for name, value in fields.items() if value}


class ChatReply(ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: Json) -> None:
        fields = validated(ChatRequest, with_other_servers_names(in_our_terms(body)))
        super().__init__(service, fields, fields.as_request())
        self._streamed_calls: Counter[int] = Counter()  # by choice
        self._opened: set[int] = set()

    def _whole_choice(self, index: int, events: list[Event]) -> Json:
        written = _message(events)
        message = {"role": "assistant", "content": None if "tool_calls" in written else "", "refusal": None} | written
        reason = events[-1].ending
        return {"index": index, "message": message, "logprobs": self._logprobs(events), "finish_reason": reason}

    def _chunk_choices(self, event: Event) -> list[Json]:
        index, delta = event.answer, _message([event])
        for call in delta.get("tool_calls", ()):
            call["index"] = self._streamed_calls[index]
            self._streamed_calls[index] += 1
        logprobs = self._logprobs([event]) if event.scored else None
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": event.ending}
        if index in self._opened:
            return [choice]
        self._opened.add(index)
        opening = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": opening, "logprobs": None, "finish_reason": None}, choice]

    def _logprobs(self, events: list[Event]) -> Json | None:
        if self.generation.request.logprobs is None:
            return None
        content = [
            self._token(each.token, each.logprobs.chosen)
            | {"top_logprobs": [self._token(*alternative) for alternative in each.logprobs.top]}
            for event in events
            for each in event.scored
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        text, data = self._tokenizer.token_text(token), self._tokenizer.token_bytes(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}
