"""What every endpoint shares: the model's text side, the engine, and the running of a request to its end."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from starlette.types import Receive

from npu_forward.errors import InputError, ModelError
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.batching.batcher import check_ids, check_prompt
from npu_forward.runtime.batching.grammar import Grammars
from npu_forward.runtime.generation.chat.conversation import Chat
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.chat_encoder import ChatEncoder
from npu_forward.runtime.text.tokenizer import Tokenizer
from npu_forward.tools.server.engine.messages import Generate, Ready, Transcribe
from npu_forward.tools.server.engine.supervisor import Inbox, Supervisor
from npu_forward.tools.server.failures import RequestError, hung_up
from npu_forward.tools.server.generation import Event, Generation
from npu_forward.tools.server.http.metrics import Metrics
from npu_forward.tools.server.options import MAX_TRANSCRIPTIONS, ServeOptions

_SECONDS_BETWEEN_WAKINGS = 1


async def _watch_client(receive: Receive, inbox: Inbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    inbox.fail(hung_up())


async def _keep_waking(inbox: Inbox) -> None:
    while True:
        await asyncio.sleep(_SECONDS_BETWEEN_WAKINGS)
        inbox.wake()


class Service:
    def __init__(self, name: str, engine: Supervisor, model: Ready, options: ServeOptions) -> None:
        self.name, self.engine, self.model = name, engine, model
        self.started = int(time.time())
        self.metrics = Metrics(engine)
        self.queue_limit = min(options.max_queue, MAX_TRANSCRIPTIONS) if model.is_speech else options.max_queue
        if not model.is_speech:
            self.tokenizer = Tokenizer(TextAssets.of(Pack(model.pack)), model.context)
            self.end_tokens = ChatEncoder(self.tokenizer).end_tokens

    @cached_property
    def chat(self) -> Chat:
        try:
            return Chat(self.tokenizer)
        except ModelError as error:
            raise InputError(f"{error}; use /v1/completions") from None

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.model.vocabulary, self.end_tokens)

    def admit(self, speech: bool) -> None:
        """Refuse before any work is done what is sure to be refused."""
        if self.model.is_speech and not speech:
            raise RequestError(400, f"{self.name} is a speech model and cannot chat; use /v1/audio/transcriptions")
        if speech and not self.model.is_speech:
            raise RequestError(400, f"{self.name} is a language model and cannot transcribe; serve a Whisper model")
        self.engine.check_room(1, self.queue_limit)

    def check_prompt(self, ids: list[int]) -> list[int]:
        check_prompt(ids, self.model.vocabulary, self.model.context)
        return ids

    def check(self, generation: Generation) -> None:
        """Find now, and in a thread, what the engine would refuse once the reply's status had gone out."""
        check_ids(list(generation.options.logit_bias), self.model.vocabulary)
        if generation.prompt_logprobs and self.model.is_sparse:
            raise InputError("sparse_prefill is not causal, so it cannot go with prompt logprobs")
        for prompt in generation.prompts:
            if prompt.grammar:
                self.grammars.constraint(prompt.grammar)

    @contextmanager
    def submit(self, jobs: Sequence[Generate | Transcribe], receive: Receive) -> Iterator[Inbox]:
        """The inbox fails when the client hangs up."""
        with self.engine.submit(jobs, self.queue_limit) as inbox:
            helpers = [asyncio.create_task(_watch_client(receive, inbox)), asyncio.create_task(_keep_waking(inbox))]
            try:
                yield inbox
            finally:
                for helper in helpers:
                    helper.cancel()

    async def follow(self, generation: Generation, inbox: Inbox) -> AsyncIterator[list[Event]]:
        """The events as they come, and an empty list now and then while none do."""
        submitted = time.perf_counter()
        while not generation.is_finished:
            events = []
            for choice, progress in await inbox.take():
                answer = generation.answers[choice]
                if answer.latest is None:
                    self.metrics.first_token.observe(time.perf_counter() - submitted)
                if not answer.is_finished:
                    events += answer.read(progress)
                if answer.is_finished:
                    self.engine.cancel([inbox.numbers[choice]])
            yield events
