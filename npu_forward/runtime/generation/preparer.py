"""A model's text side: prepares requests. That can be slow, and needs nothing of the device."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from npu_forward.runtime.generation.answer import Answer, CallOrSchemaAnswer
from npu_forward.runtime.generation.chat.prompting import Chat
from npu_forward.runtime.generation.chat.readers import Reader
from npu_forward.runtime.generation.generation import Generation
from npu_forward.runtime.generation.request import Conversation, GenerationRequest, Prompt
from npu_forward.runtime.jobs import Job, JobLimits
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.chat_encoder import ChatEncoder
from npu_forward.runtime.text.tokenizer import Tokenizer

_OWNERS = itertools.count(1)


class Preparer:
    def __init__(self, assets: TextAssets, limits: JobLimits) -> None:
        self._assets, self.limits = assets, limits

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._assets, self.limits.context)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return self._encoder.end_tokens if self._assets.tokenizer else self._assets.end_ids

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, Conversation):
            return self._chat.prepare(prompt).prompt
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def prepare(self, request: GenerationRequest) -> Generation:
        """Whatever is wrong with the request is raised here, before any of its answer has gone out."""
        blank = Job([], request.options, self.end_tokens, logprobs=request.logprobs, owner=next(_OWNERS))
        answers: list[Answer] = []
        for prompt in request.prompts:
            if isinstance(prompt, Conversation):
                answers += self._chat_answers(request, prompt, blank, len(answers))
            else:
                answers += self._raw_answers(request, self.encode(prompt), blank, len(answers))
        return Generation(request, answers)

    def _raw_answers(self, request: GenerationRequest, ids: list[int], blank: Job, first: int) -> Iterator[Answer]:
        stops = request.options.stop
        job = replace(blank, prompt=ids, prompt_logprobs=request.prompt_logprobs)
        self.limits.check(job)
        has_text = self._assets.tokenizer or stops or request.logprobs is not None
        for choice in range(request.choices):
            reader = Reader(self.tokenizer, stops, opens_text=False) if has_text else None
            yield Answer(first + choice, _job_for(choice, job, request, reader), reader)

    def _chat_answers(
        self, request: GenerationRequest, conversation: Conversation, blank: Job, first: int
    ) -> Iterator[Answer]:
        turn = self._chat.prepare(conversation)
        self.limits.check(replace(blank, prompt=turn.prompt))
        job = replace(blank, prompt=turn.prompt, grammar=turn.grammar)  # a bad schema is refused here
        stops, first_run = request.options.stop, turn.without_schema
        for choice in range(request.choices):
            if first_run:
                first_job = replace(job, choice=choice, grammar=first_run.grammar)
                yield CallOrSchemaAnswer(first + choice, first_job, first_run.new_reader(stops), turn.final_answer)
            else:
                reader = turn.new_reader(stops)
                yield Answer(first + choice, _job_for(choice, job, request, reader), reader)

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._encoder)


def _job_for(choice: int, job: Job, request: GenerationRequest, reader: Reader | None) -> Job:
    is_watched = request.is_streamed or (reader is not None and reader.may_end_early)
    return replace(job, choice=choice, is_watched=is_watched, prompt_logprobs=job.prompt_logprobs and choice == 0)
