"""A request for text, in no API's dialect: from its prompts to the events of its answers."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu_forward.runtime.batching.sequence import Request, Token
from npu_forward.runtime.generation.chat.readers import Reader
from npu_forward.runtime.generation.chat.turn import Part
from npu_forward.runtime.options import GenerationOptions
from npu_forward.runtime.sampling import Logprobs
from npu_forward.tools.server.engine.messages import Generate, Progress


class Prompt(NamedTuple):
    ids: list[int]
    new_reader: Callable[[], Reader]
    grammar: str | None = None


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    offset: int  # of its text, in characters from the start of the answer


class Event(NamedTuple):
    """What one token added to an answer, or the answer's end."""

    choice: int
    parts: list[Part]
    scored: list[Scored]
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"


class _Answer:
    def __init__(self, choice: int, reader: Reader) -> None:
        self._choice, self._reader = choice, reader
        self._unsettled: deque[Scored] = deque()  # tokens that may yet prove to be part of a stop string
        self.prompt_logprobs: list[Logprobs] = []
        self.latest: Progress | None = None
        self.tokens = 0
        self.is_finished = False
        self.may_end_early = reader.may_end_early

    def read(self, progress: Progress) -> list[Event]:
        reader, events = self._reader, []
        self.prompt_logprobs += progress.prompt_logprobs
        self.latest = progress
        for token in progress.tokens:
            parts, scored = self._push(token), self._settled()
            if parts or scored:
                events.append(Event(self._choice, parts, scored))
            if reader.is_done:
                break
        if reader.is_done or progress.finish_reason:
            cut_off = progress.finish_reason == "length" and not reader.is_done
            parts = reader.finish(cut_off)
            scored = self._settled() if reader.is_done and not reader.calls else list(self._unsettled)
            if parts or scored:
                events.append(Event(self._choice, parts, scored))
            events.append(
                Event(self._choice, [], [], "length" if cut_off else "tool_calls" if reader.calls else "stop")
            )
            self.is_finished = True
        return events

    def _push(self, token: Token) -> list[Part]:
        self.tokens += 1
        if token.is_end:
            return []
        if token.logprobs:
            self._unsettled.append(Scored(token.id, token.logprobs, self._reader.decoded))
        return self._reader.push(token.id)

    def _settled(self) -> list[Scored]:
        scored = []
        while self._unsettled and self._unsettled[0].offset < self._reader.settled:
            scored.append(self._unsettled.popleft())
        return scored


@dataclass
class Generation:
    """`choices` answers to each prompt, numbered prompt by prompt."""

    prompts: Sequence[Prompt]
    options: GenerationOptions
    choices: int = 1
    logprobs: int | None = None
    prompt_logprobs: bool = False
    is_streamed: bool = False

    def __post_init__(self) -> None:
        readers = (prompt.new_reader() for prompt in self.prompts for _ in range(self.choices))
        self.answers = [_Answer(choice, reader) for choice, reader in enumerate(readers)]

    def jobs(self, end_tokens: frozenset[int]) -> list[Generate]:
        is_watched = self.is_streamed or any(answer.may_end_early for answer in self.answers)
        return [
            Generate(
                Request(prompt.ids, self.options, end_tokens, choice, self.logprobs, self.prompt_logprobs),
                prompt.grammar,
                is_watched,
            )
            for prompt in self.prompts
            for choice in range(self.choices)
        ]

    @property
    def is_finished(self) -> bool:
        return all(answer.is_finished for answer in self.answers)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(answer.latest.cached_tokens for answer in self.answers[:: self.choices] if answer.latest)

    @property
    def completion_tokens(self) -> int:
        return sum(answer.tokens for answer in self.answers)

    @property
    def timings(self) -> dict[str, float]:
        """Of the slowest answer, with the token counts of them all."""
        reports = [answer.latest for answer in self.answers if answer.latest]
        prompt_ms, predicted_ms = (max(each.timings[key] for each in reports) for key in ("prompt_ms", "predicted_ms"))
        computed = self.prompt_tokens - self.cached_tokens
        decoded = sum(max(each.generated - 1, 0) for each in reports)  # the first token comes with the prompt
        return {
            "prompt_n": computed,
            "prompt_ms": prompt_ms,
            "prompt_per_second": computed / prompt_ms * 1e3 if prompt_ms > 0 else 0,
            "predicted_n": self.completion_tokens,
            "predicted_ms": predicted_ms,
            "predicted_per_second": decoded / predicted_ms * 1e3 if predicted_ms > 0 else 0,
        }
