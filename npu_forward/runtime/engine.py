"""The Python API for language models."""

import sys
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ForwardError, InputError
from npu_forward.log import logger
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.batching.batcher import Batcher
from npu_forward.runtime.batching.prompt_passes import prompt_logits, prompt_scores
from npu_forward.runtime.batching.runner import JobRunner
from npu_forward.runtime.generation.completion import Completion
from npu_forward.runtime.generation.events import Event, Part, text_of
from npu_forward.runtime.generation.generation import Generation
from npu_forward.runtime.generation.keywords import GivenPrompt, prompt_of, request_of
from npu_forward.runtime.generation.preparer import Preparer
from npu_forward.runtime.importing.importer import Model, open_pack
from npu_forward.runtime.loading import open_runner
from npu_forward.runtime.options import LoadOptions
from npu_forward.runtime.text.tokenizer import Tokenizer

_SECONDS_BETWEEN_PROGRESS = 5


class Engine:
    """A loaded model. Threads and tasks may share one; their requests then share its passes.

    A prompt is a list of token ids, raw text, or a list of chat messages.
    """

    def __init__(self, pack: Pack, runner: JobRunner) -> None:
        self.pack = pack
        self.preparer = Preparer(runner.assets, runner.batcher.forward.limits)
        self._runner: JobRunner | None = runner
        self._turns = runner.lease.device.turns
        self._abandoned: deque[Generation] = deque()  # for the next thread that has the turn to cancel

    @classmethod
    def load(cls, model: Model, **options: Any) -> Self:
        """`options` are the fields of `LoadOptions`."""
        chosen = LoadOptions.of(**options)
        pack = open_pack(model, chosen.weights)
        return cls(pack, open_runner(pack, chosen))

    @property
    def runner(self) -> JobRunner:
        if self._runner is None:
            raise ForwardError("the engine is closed")
        return self._runner

    @property
    def batcher(self) -> Batcher:
        return self.runner.batcher

    @property
    def tokenizer(self) -> Tokenizer:
        return self.preparer.tokenizer

    def encode(self, prompt: GivenPrompt, **template_variables: Any) -> list[int]:
        return self.preparer.encode(prompt_of(prompt, {"chat_template_kwargs": template_variables}))

    def generate(self, prompt: GivenPrompt, **options: Any) -> Completion:
        """`options` are the fields of `GenerationOptions` and of `ChatSettings`, `schema`, `strict` and `logprobs`."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Sequence[GivenPrompt], **options: Any) -> list[Completion]:
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts")
        generation = self.prepare(prompts, **options)
        events = [event for batch in self.follow(generation) for event in batch]
        return self.completions(generation, events, options.get("schema"))

    def stream(self, prompt: GivenPrompt, **options: Any) -> Iterator[str]:
        """Pieces of text that join to what `generate` gives. Work starts when the first is asked for."""
        with closing(self.follow(self.prepare([prompt], **options))) as batches:
            yield from filter(None, map(text_of, batches))

    def stream_parts(self, prompt: GivenPrompt, **options: Any) -> Iterator[Part | Completion]:
        """Each piece of reasoning or content and each tool call as it comes, and last the whole completion."""
        generation, events = self.prepare([prompt], **options), []
        with closing(self.follow(generation)) as batches:
            for batch in batches:
                events += batch
                yield from (part for event in batch for part in event.parts)
        yield from self.completions(generation, events, options.get("schema"))

    async def agenerate(self, prompt: GivenPrompt, **options: Any) -> Completion:
        generation = await _in_thread(self.prepare, [prompt], **options)
        async with aclosing(self._afollow(generation)) as batches:
            events = [event async for batch in batches for event in batch]
        return self.completions(generation, events, options.get("schema"))[0]

    async def astream(self, prompt: GivenPrompt, **options: Any) -> AsyncIterator[str]:
        generation = await _in_thread(self.prepare, [prompt], **options)
        async with aclosing(self._afollow(generation)) as batches:
            async for batch in batches:
                if piece := text_of(batch):
                    yield piece

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """float32 (len(ids), vocabulary)"""
        rows = (row for part in self.logits_by_pass(ids) for row in part)
        return np.fromiter(rows, np.dtype((np.float32, self.batcher.forward.vocabulary)))

    def logits_by_pass(self, ids: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        """The rows of `logits`, some at a time. Each array overwrites the last. Other threads wait meanwhile."""
        tokens = self.encode(ids)
        with self._turns.take():
            yield from prompt_logits(self.batcher, tokens)

    def attention_scores(self, ids: Sequence[int], window: int | None = None) -> NDArray[np.float32]:
        """float32 (layers, len(ids)): the attention that each token gets, summed over the heads and the last queries.

        `window` is the number of those queries. None means 1, and 0 gives zeros.
        """
        tokens = self.encode(ids)
        with self._turns.take():
            return prompt_scores(self.batcher, tokens, window)

    def prepare(self, prompts: Sequence[GivenPrompt], **options: Any) -> Generation:
        """A request that is ready for `follow`."""
        return self.preparer.prepare(request_of(prompts, options))

    def follow(self, generation: Generation) -> Generator[list[Event]]:
        """Run passes until the answers are complete, yielding after each the events that it brought."""
        reported = time.monotonic()
        try:
            while not generation.is_finished:
                yield self._advance(generation)
                if time.monotonic() - reported > _SECONDS_BETWEEN_PROGRESS:
                    reported = time.monotonic()
                    self._log_prompt_progress(generation)
        finally:
            self._abandon(generation)

    def completions(self, generation: Generation, events: list[Event], schema: Any = None) -> list[Completion]:
        by_choice = generation.by_choice(events)
        return [Completion.of(self.preparer, answer, by_choice[answer.index], schema) for answer in generation.answers]

    def close(self) -> None:
        if self._runner and not self._turns.is_stranded:
            with self._turns.take():
                runner, self._runner = self._runner, None
                if runner:  # unless another thread was first
                    runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _afollow(self, generation: Generation) -> AsyncGenerator[list[Event]]:
        try:
            while not generation.is_finished:
                yield await _in_thread(self._advance, generation)
        finally:
            self._abandon(generation)

    def _advance(self, generation: Generation) -> list[Event]:
        """A pass is run only if other requests' passes have not brought this one any news."""
        with self._turns.take():
            runner = self.runner
            self._cancel_abandoned()
            runner.obey(generation.take_orders())
            if not (news := runner.take_news(generation.running)):
                runner.step()
                news = runner.take_news(generation.running)
            events = generation.read(news)
            runner.obey(generation.take_orders())
            self._cancel_abandoned()
            return events

    def _abandon(self, generation: Generation) -> None:
        """The garbage collector may call this in the middle of a pass, so it cancels only if nobody has the turn."""
        if generation.is_finished or sys.is_finalizing():
            return
        self._abandoned.append(generation)
        with self._turns.take_if_free() as has_turn:
            if has_turn and self._runner:
                self._cancel_abandoned()

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            generation = self._abandoned.popleft()
            generation.abandon()
            self.runner.obey(generation.take_orders())

    def _log_prompt_progress(self, generation: Generation) -> None:
        sequence = self.runner.sequences.get(next(iter(generation.running), -1))
        if sequence and not sequence.generated:
            logger().info(f"reading the prompt: {sequence.cache.position} of {len(sequence.tokens)} tokens")


async def _in_thread[Result](function: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    import asyncio  # slow to import, and a caller that awaits has it already

    return await asyncio.to_thread(function, *arguments, **keywords)
