"""A completion's reply, whole or streamed. Chat and text completions differ only in the shape of a choice."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import ClassVar

from npu_forward.runtime.generation.events import Event
from npu_forward.runtime.generation.request import GenerationRequest
from npu_forward.tools.server.dialects.openai.fields import SamplingFields
from npu_forward.tools.server.dialects.openai.wire import server_sent
from npu_forward.tools.server.http.json_text import Json
from npu_forward.tools.server.service import Service


class ChoicesReply(ABC):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, service: Service, fields: SamplingFields, request: GenerationRequest) -> None:
        service.check_size(len(request.prompts) * request.choices)
        preparer = service.preparer
        self.generation, self._tokenizer = preparer.prepare(request), preparer.tokenizer
        self._streams_usage = fields.stream_options.include_usage
        self._head = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_kind if request.is_streamed else self.whole_kind,
            "created": int(time.time()),
            "model": service.name,
        }

    @abstractmethod
    def _whole_choice(self, index: int, events: list[Event]) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, event: Event) -> list[Json]: ...

    def whole(self, events: list[Event]) -> Json:
        by_choice = self.generation.by_choice(events)
        choices = [self._whole_choice(index, its_events) for index, its_events in enumerate(by_choice)]
        return self._head | {"choices": choices} | self._totals()

    def chunks(self, events: list[Event]) -> bytes:
        head = self._head | {"usage": None} if self._streams_usage else self._head
        chunks = [head | {"choices": [choice]} for event in events for choice in self._chunk_choices(event)]
        if not self.generation.is_finished:
            return b"".join(map(server_sent, chunks))
        chunks[-1]["timings"] = self._timings()
        if self._streams_usage:
            chunks.append(head | {"choices": []} | self._totals())
        return b"".join(map(server_sent, chunks)) + b"data: [DONE]\n\n"

    def _totals(self) -> Json:
        generation = self.generation
        usage = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }
        return {"usage": usage, "timings": self._timings()}

    def _timings(self) -> Json:
        """As llama.cpp's server gives them: the times of the slowest answer, with the token counts of them all."""
        generation = self.generation
        prompt_ms = max(answer.timings["prompt_ms"] for answer in generation.answers)
        predicted_ms = max(answer.timings["predicted_ms"] for answer in generation.answers)
        computed = generation.prompt_tokens - generation.cached_tokens
        # An answer's first token comes with its prompt.
        decoded = sum(max(len(answer.tokens) - 1, 0) for answer in generation.answers)
        return {
            "prompt_n": computed,
            "prompt_ms": prompt_ms,
            "prompt_per_second": computed / prompt_ms * 1e3 if prompt_ms > 0 else 0,
            "predicted_n": generation.completion_tokens,
            "predicted_ms": predicted_ms,
            "predicted_per_second": decoded / predicted_ms * 1e3 if predicted_ms > 0 else 0,
        }
