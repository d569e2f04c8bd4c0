"""A finished answer, as the Python API returns it."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from pydantic import ValidationError

from npu_forward.errors import ForwardError, first_problem
from npu_forward.runtime.generation.answer import Answer
from npu_forward.runtime.generation.events import Event, ToolCall, calls_of, text_of
from npu_forward.runtime.generation.keywords import is_model_class
from npu_forward.runtime.generation.preparer import Preparer
from npu_forward.runtime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenLogprob:
    id: int
    text: str  # a byte that is only part of a character is written as \xNN
    logprob: float
    top: list["TokenLogprob"] = field(default_factory=list)  # the alternatives, likeliest first

    @classmethod
    def of(cls, tokenizer: Tokenizer, token: int, logprob: float, top: list[tuple[int, float]]) -> "TokenLogprob":
        return cls(token, tokenizer.token_text(token), logprob, [cls.of(tokenizer, *each, []) for each in top])


@dataclass(frozen=True)
class Completion:
    text: str
    ids: list[int]  # with the end token, if one ended the answer
    finish_reason: str  # "stop", "length" or "tool_calls"
    prompt_tokens: int
    cached_tokens: int
    timings: dict[str, float]
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None  # one for each of `ids`
    schema: Any = field(default=None, repr=False)  # as it was given

    @classmethod
    def of(cls, preparer: Preparer, answer: Answer, events: list[Event], schema: Any) -> Self:
        logprobs = None
        if answer.job.logprobs is not None:
            tokenizer = preparer.tokenizer
            logprobs = [TokenLogprob.of(tokenizer, each.id, *each.logprobs) for each in answer.tokens if each.logprobs]
        return cls(
            text=text_of(events),
            ids=[token.id for token in answer.tokens],
            finish_reason=str(answer.ending),
            prompt_tokens=answer.prompt_tokens,
            cached_tokens=answer.cached_tokens,
            timings=answer.timings,
            reasoning=text_of(events, "reasoning"),
            tool_calls=calls_of(events),
            logprobs=logprobs,
            schema=schema,
        )

    @cached_property
    def parsed(self) -> Any:
        """The text's value under the schema. None without a schema, or if the text is a call or was cut short."""
        if self.schema is None or self.finish_reason != "stop":
            return None
        try:
            value = json.loads(self.text)
        except ValueError:  # a stop string has cut it
            return None
        try:
            return self.schema.model_validate_json(self.text) if is_model_class(self.schema) else value
        except ValidationError as error:  # of a validator, or of a keyword that was skipped
            raise ForwardError(f"the answer is not a valid {self.schema.__name__}: {first_problem(error)}") from None
