"""POST /v1/completions"""

from itertools import accumulate
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator

from npu_forward.errors import bad_field, validated
from npu_forward.runtime.generation.events import Event, text_of
from npu_forward.runtime.generation.request import GenerationRequest
from npu_forward.runtime.sampling import Logprobs
from npu_forward.runtime.text.stream import Detokenizer
from npu_forward.runtime.text.tokenizer import Tokenizer
from npu_forward.tools.server.dialects.openai.fields import SamplingFields, in_our_terms
from npu_forward.tools.server.dialects.openai.reply import ChoicesReply
from npu_forward.tools.server.http.json_text import Json
from npu_forward.tools.server.options import MAX_COPIED_LOGPROBS, MAX_TOP_LOGPROBS
from npu_forward.tools.server.service import Service

# Tools and schemas need the chat template.
_FOR_CHATS_ONLY: dict[str, tuple[Any, ...]] = {"tools": (), "response_format": ({"type": "text"},)}
_FOR_CHATS_ONLY |= dict.fromkeys(("json_schema", "guided_json", "structured_outputs", "format"), ())


def _is_ids(given: Any) -> bool:
    return isinstance(given, list) and all(type(token) is int for token in given)


def _as_prompts(given: Any) -> list[str | list[int]]:
    prompts = given if isinstance(given, list) and not _is_ids(given) else [given]
    if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
        raise ValueError("must be text, token ids, or a list of either")
    if not all(prompts):
        raise ValueError("the prompt is empty")
    return prompts


def _as_count(logprobs: Any) -> Any:
    """Some clients send the chat API's switch here."""
    return None if logprobs is False else logprobs


class CompletionRequest(SamplingFields):
    unsupported = {**SamplingFields.unsupported, **_FOR_CHATS_ONLY}  # noqa: RUF012

    prompt: Annotated[list[str | list[int]], PlainValidator(_as_prompts)]
    echo: bool = False
    logprobs: Annotated[Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None, BeforeValidator(_as_count)] = None


class _Echo(NamedTuple):
    text: str
    ids: list[int]
    offsets: list[int]


def _echo(tokenizer: Tokenizer, given: str | list[int], ids: list[int]) -> _Echo:
    pieces = list(map(Detokenizer(tokenizer, special=tokenizer.special).decode, ids))
    text = given if isinstance(given, str) else "".join(pieces)
    added = sum(map(len, pieces)) - len(text)  # a BOS token, which the text does not have
    starts = accumulate(map(len, pieces[:-1]), initial=-added)
    return _Echo(text, ids, [max(start, 0) for start in starts])


class CompletionReply(ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, service: Service, body: Json) -> None:
        fields = validated(CompletionRequest, in_our_terms(body))
        scores_prompts = fields.echo and fields.logprobs is not None
        request = GenerationRequest(
            fields.prompt, fields.options(), fields.n, fields.logprobs, scores_prompts, fields.stream
        )
        super().__init__(service, fields, request)
        copies = self.generation.prompt_tokens * (fields.n - 1) * (1 + (fields.logprobs or 0))
        if scores_prompts and copies > MAX_COPIED_LOGPROBS:
            raise bad_field("n", f"echo would repeat {copies} logprobs, and the limit is {MAX_COPIED_LOGPROBS}")
        self._echoes: list[_Echo] = []  # by prompt
        if fields.echo:
            for given, answer in zip(fields.prompt, self.generation.answers[:: fields.n], strict=True):
                self._echoes.append(_echo(self._tokenizer, given, answer.job.prompt))
        self._echoed: set[int] = set()  # choices

    def _chunk_choices(self, event: Event) -> list[Json]:
        return [self._whole_choice(event.answer, [event])]

    def _whole_choice(self, index: int, events: list[Event]) -> Json:
        generation, text = self.generation, text_of(events)
        echo = self._echoes[index // generation.request.choices] if self._echoes else _Echo("", [], [])
        rows: list[tuple[int, Logprobs | None, int]] = [
            (each.token, each.logprobs, len(echo.text) + each.offset) for event in events for each in event.scored
        ]
        if index not in self._echoed:
            self._echoed.add(index)
            text = echo.text + text
            scorer = generation.first_choice(generation.answers[index])
            scores = [None, *scorer.prompt_logprobs]  # nothing comes before the first token, so it has none
            rows = [*zip(echo.ids, scores, echo.offsets, strict=False), *rows]
        logprobs = None if generation.request.logprobs is None else self._logprobs(rows)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": events[-1].ending}

    def _logprobs(self, rows: list[tuple[int, Logprobs | None, int]]) -> Json:
        name = self._tokenizer.token_text

        def likeliest(token: int, logprobs: Logprobs) -> dict[str, float]:
            """As at OpenAI, the chosen token is always among them."""
            return {name(each): logprob for each, logprob in [*logprobs.top, (token, logprobs.chosen)]}

        return {
            "tokens": [name(token) for token, _, _ in rows],
            "token_logprobs": [logprobs and logprobs.chosen for _, logprobs, _ in rows],
            "top_logprobs": [logprobs and likeliest(token, logprobs) for token, logprobs, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }
