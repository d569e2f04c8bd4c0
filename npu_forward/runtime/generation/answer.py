"""One answer: the job that it needs next, and its tokens read as events."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from npu_forward.log import logger
from npu_forward.runtime.generation.chat.readers import Reader
from npu_forward.runtime.generation.chat.turn import Turn
from npu_forward.runtime.generation.events import Ending, Event, Part, Scored, Text
from npu_forward.runtime.jobs import Job, Progress, Token
from npu_forward.runtime.sampling import Logprobs


class Answer:
    def __init__(self, index: int, job: Job, reader: Reader | None) -> None:
        """Without a reader, which takes a tokenizer, it has only ids."""
        self.index, self.job, self._reader = index, job, reader
        self.prompt_tokens = len(job.prompt)
        self.tokens: list[Token] = []  # with the end token, if one ended the answer
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.timings: dict[str, float] = {}
        self.has_reported = False  # its job has read the prompt
        self.ending: Ending | None = None
        self._unsettled: deque[Scored] = deque()  # tokens that may yet prove to be part of a stop string

    def read(self, progress: Progress) -> list[Event]:
        """The events that this brings. Afterwards `job` may be another, which then takes the place of the last."""
        self._note(progress)
        events = []
        for token in progress.tokens:
            events += self._read_token(token)
            if self._reader and self._reader.is_done:
                return events + self._finish(is_cut_off=False)
        if progress.finish_reason == "repetition":
            logger().warning("an answer was ended because it only repeated itself; set max_tokens to let it run on")
        if progress.finish_reason:
            events += self._finish(is_cut_off=progress.finish_reason != "stop")
        return events

    def _note(self, progress: Progress) -> None:
        self.has_reported = True
        self.prompt_logprobs += progress.prompt_logprobs
        self.cached_tokens, self.timings = progress.cached_tokens, progress.timings

    def _read_token(self, token: Token) -> list[Event]:
        self.tokens.append(token)
        if token.is_end or not self._reader:
            return []
        if token.logprobs:
            self._unsettled.append(Scored(token.id, token.logprobs, self._reader.decoded))
        parts = self._reader.push(token.id)
        return self._events(parts, self._take_settled(self._reader))

    def _finish(self, is_cut_off: bool) -> list[Event]:
        reader, events = self._reader, []
        self.ending = "length" if is_cut_off else "stop"
        if reader:
            parts = reader.finish(is_cut_off)
            met_a_stop_string = reader.is_done and not reader.calls
            events = self._events(parts, self._take_settled(reader) if met_a_stop_string else list(self._unsettled))
            if reader.calls and not is_cut_off:
                self.ending = "tool_calls"
        return [*events, Event(self.index, [], [], self.ending)]

    def _take_settled(self, reader: Reader) -> list[Scored]:
        scored = []
        while self._unsettled and self._unsettled[0].offset < reader.settled:
            scored.append(self._unsettled.popleft())
        return scored

    def _events(self, parts: list[Part], scored: list[Scored]) -> list[Event]:
        return [Event(self.index, parts, scored)] if parts or scored else []


def _one_token_at_a_time(progress: Progress) -> list[Progress]:
    """So that the end of the reasoning is found at the same token, however many came in one report."""
    steps = [progress._replace(tokens=[token], finish_reason=None) for token in progress.tokens]
    return [*steps, progress._replace(tokens=[])]


class CallOrSchemaAnswer(Answer):
    """For a turn with both tools and a schema, which binds only a final answer.

    The model first runs without the schema, so that it makes the call that it would make anyway. Its content is
    withheld. If it makes no call, the answer is generated again under the schema, from the end of its reasoning.
    """

    def __init__(self, index: int, job: Job, reader: Reader, final_answer: Callable[[list[int]], Turn]) -> None:
        super().__init__(index, replace(job, is_watched=True), reader)
        self._final_answer = final_answer
        self._first_reader = reader
        self._is_first_run = True
        self._reasoning_tokens = 0
        self._has_content = False
        self._held_scores: list[Scored] = []  # from after the reasoning
        self._first_report: Progress | None = None

    def read(self, progress: Progress) -> list[Event]:
        if not self._is_first_run:
            return super().read(self._as_part_of_the_whole(progress))
        self._first_report, events = progress, []
        for step in _one_token_at_a_time(progress):
            was_past_reasoning = self._first_reader.is_past_reasoning
            for event in super().read(step):
                events += self._without_content(event)
            if self._first_reader.is_past_reasoning and not was_past_reasoning:
                self._reasoning_tokens = len(self.tokens)
            if self._is_answering():
                self._start_final_answer()
                return [event for event in events if not event.ending]
            if self.ending:
                break
        return events

    def _is_answering(self) -> bool:
        """Only the end can tell, since a call may come after any amount of content."""
        if self._first_reader.has_begun_a_call:
            return False
        return self.ending == "stop" or (self.ending == "length" and self._has_content)

    def _without_content(self, event: Event) -> list[Event]:
        content = [part for part in event.parts if isinstance(part, Text) and part.kind == "content"]
        self._has_content |= bool(content)
        parts = [part for part in event.parts if part not in content]
        self._held_scores += event.scored
        if not parts and not event.ending:
            return []
        scored, self._held_scores = self._held_scores, []
        return [event._replace(parts=parts, scored=scored)]

    def _start_final_answer(self) -> None:
        del self.tokens[self._reasoning_tokens :]
        turn, options = self._final_answer([token.id for token in self.tokens]), self.job.options
        if options.max_tokens is not None:
            options = options.model_copy(update={"max_tokens": options.max_tokens - len(self.tokens)})
        self.job = replace(self.job, prompt=turn.prompt, options=options, grammar=turn.grammar)
        self._reader, self._is_first_run, self.ending = turn.new_reader(options.stop), False, None
        self._unsettled.clear()

    def _as_part_of_the_whole(self, progress: Progress) -> Progress:
        """The prompt is that of the first run, and all the time since then went into the answer."""
        assert self._first_report
        first = self._first_report
        predicted_ms = first.timings["predicted_ms"] + sum(progress.timings.values())
        return progress._replace(
            cached_tokens=first.cached_tokens, timings=first.timings | {"predicted_ms": predicted_ms}
        )
