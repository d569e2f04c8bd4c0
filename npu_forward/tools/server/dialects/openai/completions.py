"""POST /v1/completions"""

from functools import partial
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PlainValidator

from npu_forward.runtime.generation.chat.readers import Reader
from npu_forward.runtime.generation.chat.turn import Text
from npu_forward.runtime.sampling import Logprobs
from npu_forward.runtime.text.stream import Detokenizer
from npu_forward.tools.server.dialects.openai.fields import SamplingFields
from npu_forward.tools.server.dialects.openai.reply import Reply
from npu_forward.tools.server.dialects.openai.wire import Json, parsed
from npu_forward.tools.server.generation import Event, Generation, Prompt
from npu_forward.tools.server.options import MAX_TOP_LOGPROBS
from npu_forward.tools.server.service import Service


def _is_ids(given: Any) -> bool:
    return isinstance(given, list) and all(type(token) is int for token in given)


def _as_prompts(given: Any) -> list[str | list[int]]:
    prompts = given if isinstance(given, list) and not _is_ids(given) else [given]
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
        raise ValueError("must be text, token ids, or a list of either")
    if not all(prompts):
        raise ValueError("the prompt is empty")
    return prompts


class CompletionRequest(SamplingFields):
    unsupported = {**SamplingFields.unsupported, "tools": ([],), "response_format": ({"type": "text"},)}  # noqa: RUF012

    prompt: Annotated[list[str | list[int]], PlainValidator(_as_prompts)]
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)


class _Echo(NamedTuple):
    text: str
    ids: list[int]
    offsets: list[int]


def _echo(service: Service, given: str | list[int], ids: list[int]) -> _Echo:
    pieces = list(map(Detokenizer(service.tokenizer, keep_special=True).decode, ids))
    text = given if isinstance(given, str) else "".join(pieces)
    added = sum(map(len, pieces)) - len(text)  # a BOS token, which the text does not have
    return _Echo(text, ids, [max(start, 0) for start in accumulate(map(len, pieces[:-1]), initial=-added)])


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, body: bytes) -> None:
        request, tokenizer = parsed(CompletionRequest, body), service.tokenizer
        service.engine.check_room(len(request.prompt) * request.n, service.queue_limit)
        encoded = [
            service.check_prompt(tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
            for prompt in request.prompt
        ]
        generation = Generation(
            [Prompt(ids, partial(Reader, tokenizer, request.stop, ids)) for ids in encoded],
            request.options(),
            request.n,
            request.logprobs,
            prompt_logprobs=request.echo and request.logprobs is not None,
            is_streamed=request.stream,
        )
        super().__init__(service, request, generation)
        self._echoes = list(map(partial(_echo, service), request.prompt, encoded)) if request.echo else []
        self._echoed: set[int] = set()  # choices

    def _chunk_choices(self, news: Event) -> list[Json]:
        return [self._whole_choice(news.choice, [news])]

    def _whole_choice(self, index: int, events: list[Event]) -> Json:
        generation = self._generation
        echo = self._echoes[index // generation.choices] if self._echoes else _Echo("", [], [])
        text = "".join(part.text for news in events for part in news.parts if isinstance(part, Text))
        rows: list[tuple[int, Logprobs | None, int]] = [
            (each.token, each.logprobs, len(echo.text) + each.offset) for news in events for each in news.scored
        ]
        if index not in self._echoed:
            self._echoed.add(index)
            text = echo.text + text
            rows[:0] = zip(echo.ids, [None, *generation.answers[index].prompt_logprobs], echo.offsets, strict=False)
        logprobs = None if generation.logprobs is None else self._logprobs(rows)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": events[-1].finish_reason}

    def _logprobs(self, rows: list[tuple[int, Logprobs | None, int]]) -> Json:
        def name(token: int) -> str:
            return self._service.tokenizer.token_bytes(token).decode(errors="backslashreplace")

        def likeliest(token: int, logprobs: Logprobs) -> dict[str, float]:
            """As at OpenAI, the chosen token is always among them."""
            return {name(each): logprob for each, logprob in [*logprobs.top, (token, logprobs.chosen)]}

        return {
            "tokens": [name(token) for token, _, _ in rows],
            "token_logprobs": [logprobs and logprobs.chosen for _, logprobs, _ in rows],
            "top_logprobs": [logprobs and likeliest(token, logprobs) for token, logprobs, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }
