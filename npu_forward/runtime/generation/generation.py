"""One request under way. Its driver gives `take_orders` to a `JobRunner`, here or elsewhere, and the news to `read`."""

import itertools
from collections.abc import Mapping

from npu_forward.runtime.generation.answer import Answer
from npu_forward.runtime.generation.events import Event
from npu_forward.runtime.generation.request import GenerationRequest
from npu_forward.runtime.jobs import Job, Orders, Progress

_NUMBERS = itertools.count()


class Generation:
    def __init__(self, request: GenerationRequest, answers: list[Answer]) -> None:
        """`answers` has `request.choices` for each prompt, prompt by prompt."""
        self.request, self.answers = request, answers
        self.running: dict[int, Answer] = {}  # by job number
        self._unstarted = list(answers)
        self._unwanted: list[int] = []  # jobs

    @property
    def is_finished(self) -> bool:
        return not (self.running or self._unstarted)

    def first_choice(self, answer: Answer) -> Answer:
        """The first answer to the same prompt. It alone scores the prompt."""
        return self.answers[answer.index - answer.job.choice]

    def take_orders(self) -> Orders[Job]:
        """The jobs to start and to cancel now."""
        starting = {}
        if self._unstarted:
            starting = {next(_NUMBERS): answer for answer in self._unstarted if self._can_start(answer)}
            self._unstarted = [answer for answer in self._unstarted if not self._can_start(answer)]
            self.running |= starting
        cancelled, self._unwanted = self._unwanted, []
        return Orders({number: answer.job for number, answer in starting.items()}, cancelled)

    def read(self, news: Mapping[int, Progress | Exception]) -> list[Event]:
        """A job's failure is raised. News of a job that is no longer wanted is passed over."""
        events = []
        for number, progress in news.items():
            if (answer := self.running.get(number)) is None:
                continue
            if isinstance(progress, Exception):
                raise progress
            job = answer.job
            events += answer.read(progress)
            if answer.job is not job:
                self._unstarted.append(answer)
            if answer.ending or answer.job is not job:
                del self.running[number]
                if not progress.finish_reason:
                    self._unwanted.append(number)
        return events

    def by_choice(self, events: list[Event]) -> list[list[Event]]:
        sorted_events: list[list[Event]] = [[] for _ in self.answers]
        for event in events:
            sorted_events[event.answer].append(event)
        return sorted_events

    def abandon(self) -> None:
        """Nothing more is wanted. The next orders cancel what is still running."""
        self._unwanted += self.running
        self.running, self._unstarted = {}, []

    @property
    def prompt_tokens(self) -> int:
        return sum(answer.prompt_tokens for answer in self.answers[:: self.request.choices])

    @property
    def cached_tokens(self) -> int:
        return sum(answer.cached_tokens for answer in self.answers[:: self.request.choices])

    @property
    def completion_tokens(self) -> int:
        return sum(len(answer.tokens) for answer in self.answers)

    def _can_start(self, answer: Answer) -> bool:
        """The other choices wait for the prompt's scores, and then find the prompt in the prefix cache."""
        first = self.first_choice(answer)
        return answer is first or not self.request.prompt_logprobs or first.has_reported
