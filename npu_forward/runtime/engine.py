"""The Python API."""

import operator
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ForwardError, InputError
from npu_forward.log import logger
from npu_forward.packs.format.names import TOKENIZER
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.batching import sequence as token_level
from npu_forward.runtime.batching.batcher import Batcher
from npu_forward.runtime.batching.prompt_passes import prompt_scores
from npu_forward.runtime.generation.chat.readers import plain_text_of_chat
from npu_forward.runtime.importing.importer import Model, open_pack
from npu_forward.runtime.loading import open_batcher, prompt_logits
from npu_forward.runtime.options import GenerationOptions, LoadOptions
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.runtime.text.chat_encoder import ChatEncoder, Message
from npu_forward.runtime.text.stream import TextStream
from npu_forward.runtime.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]
_SECONDS_BETWEEN_PROGRESS = 5


@dataclass(frozen=True)
class Completion:
    text: str
    ids: list[int]  # with the end token, if one ended the answer
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    cached_tokens: int
    timings: dict[str, float]


class Answer:
    """Reads one sequence's tokens as text, and watches for its stop strings."""

    def __init__(self, sequence: token_level.TokenSequence, stream: TextStream | None) -> None:
        self.sequence, self._stream = sequence, stream
        self.ids: list[int] = []
        self._pieces: list[str] = []
        self.finish_reason: str | None = None

    def read(self) -> str:
        """The text that has arrived since the last call."""
        sequence, stream, text = self.sequence, self._stream, ""
        while sequence.unread and not self.finish_reason:
            token = sequence.unread.popleft()
            self.ids.append(token.id)
            if stream and not token.is_end:
                text += stream.push_token(token.id)
                self.finish_reason = "stop" if stream.stopped else None
        if sequence.finish_reason and not self.finish_reason:
            if sequence.error:
                raise sequence.error
            self.finish_reason = sequence.finish_reason
            text += stream.flush() if stream else ""
        self._pieces.append(text)
        return text

    def completion(self) -> Completion:
        sequence, text = self.sequence, "".join(self._pieces)
        counts = len(sequence.request.prompt), sequence.cached_tokens
        return Completion(text, self.ids, str(self.finish_reason), *counts, sequence.timings)


class Engine:
    """A loaded model. Threads may share one; their requests then share its passes.

    A prompt is a list of token ids, raw text, or a list of chat messages.
    """

    def __init__(self, pack: Pack, batcher: Batcher) -> None:
        self.pack = pack
        self._batcher: Batcher | None = batcher
        self._lock = threading.RLock()

    @classmethod
    def load(cls, model: Model, **options: Any) -> Self:
        """`options` are the fields of `LoadOptions`."""
        chosen = LoadOptions.of(**options)
        pack = open_pack(model, chosen.weights)
        return cls(pack, open_batcher(pack, chosen))

    @property
    def batcher(self) -> Batcher:
        if self._batcher is None:
            raise ForwardError("the engine is closed")
        return self._batcher

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(TextAssets.of(self.pack), self.batcher.forward.context)

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def encode(self, prompt: Prompt, **template_variables: Any) -> list[int]:
        if not isinstance(prompt, str | list | tuple | range | np.ndarray):
            raise InputError(f"a prompt is text, token ids or chat messages, not {type(prompt).__name__}")
        if len(prompt) == 0:
            raise InputError("the prompt is empty")
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if isinstance(prompt[0], Mapping):
            return self.chat_encoder.encode(cast(Sequence[Message], prompt), template_variables)
        try:
            return [operator.index(token) for token in cast(Sequence[int], prompt)]
        except TypeError:
            raise InputError(
                "a list prompt holds token ids or chat messages; for several, use generate_batch"
            ) from None

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        """`options` are the fields of `GenerationOptions`, and `chat_template_kwargs`."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]:
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts")
        answers = self.submit(prompts, **options)
        for _ in self.follow(answers):
            pass
        return [answer.completion() for answer in answers]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of text that join to what `generate` gives. Work starts when the first is asked for."""
        yield from filter(None, self.follow(self.submit([prompt], **options)))

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """float32 (len(ids), vocabulary)"""
        tokens = self.encode(ids)
        with self._lock:
            parts = prompt_logits(self.batcher, tokens)
            rows = (row for part in parts for row in part)
            return np.fromiter(rows, np.dtype((np.float32, self.batcher.forward.vocabulary)))

    def attention_scores(self, ids: Sequence[int], window: int | None = None) -> NDArray[np.float32]:
        """float32 (layers, len(ids)): the attention that each token gets, summed over the heads and the last queries.

        `window` is the number of those queries. None means 1, and 0 gives zeros.
        """
        tokens = self.encode(ids)
        with self._lock:
            return prompt_scores(self.batcher, tokens, window)

    def submit(
        self, prompts: Sequence[Prompt], chat_template_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> list[Answer]:
        """Queue every prompt, or none. Pass the result to `follow`."""
        chosen = GenerationOptions.of(**options)
        has_text = TOKENIZER in self.pack.manifest.files or bool(chosen.stop)
        end_tokens = self.chat_encoder.end_tokens if has_text else TextAssets.of(self.pack).end_ids
        encoded = [self.encode(prompt, **(chat_template_kwargs or {})) for prompt in prompts]
        answers: list[Answer] = []
        with self._lock:
            try:
                for prompt, ids in zip(prompts, encoded, strict=True):
                    sequence = self.batcher.add(token_level.Request(ids, chosen, end_tokens))
                    answers.append(Answer(sequence, self._text_stream(prompt, ids, chosen.stop) if has_text else None))
            except BaseException:
                self._cancel(answers)
                raise
        return answers

    def follow(self, answers: Sequence[Answer]) -> Iterator[str]:
        """Run passes until the answers are complete, yielding after each the text that it brought."""
        unfinished, reported = list(answers), time.monotonic()
        try:
            while unfinished:
                with self._lock:
                    if not any(each.sequence.unread or each.sequence.finish_reason for each in unfinished):
                        self.batcher.step()
                    text = "".join([answer.read() for answer in unfinished])
                    self._cancel([answer for answer in unfinished if answer.finish_reason])
                unfinished = [answer for answer in unfinished if not answer.finish_reason]
                if unfinished and not unfinished[0].ids and time.monotonic() - reported > _SECONDS_BETWEEN_PROGRESS:
                    sequence, reported = unfinished[0].sequence, time.monotonic()
                    logger().info(f"reading the prompt: {sequence.cache.position} of {len(sequence.tokens)} tokens")
                yield text
        finally:
            if not sys.is_finalizing():
                self._cancel(unfinished)

    def close(self) -> None:
        with self._lock:
            if self._batcher:
                self._batcher.forward.launcher.close()
            self._batcher = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _text_stream(self, prompt: Prompt, ids: list[int], stops: list[str]) -> TextStream:
        if not isinstance(prompt[0], Mapping):
            return TextStream(self.tokenizer, stops, after=ids)
        return plain_text_of_chat(self.tokenizer, stops)

    def _cancel(self, answers: Sequence[Answer]) -> None:
        with self._lock:
            for answer in answers if self._batcher else ():
                self.batcher.finish(answer.sequence)
