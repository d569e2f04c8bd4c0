"""An assistant's turn that is ready to be generated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from npu_forward.runtime.generation.chat.channel_reader import ChannelReader
from npu_forward.runtime.generation.chat.formats import HARMONY, Layout
from npu_forward.runtime.generation.chat.lark import write_grammar
from npu_forward.runtime.generation.chat.readers import Reader
from npu_forward.runtime.generation.chat.tag_reader import TagReader
from npu_forward.runtime.generation.request import Wishes
from npu_forward.runtime.jobs import Grammar
from npu_forward.runtime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Turn:
    tokenizer: Tokenizer
    prompt: list[int]
    layout: Layout
    wishes: Wishes

    @cached_property
    def grammar(self) -> Grammar | None:
        if not self.wishes.needs_grammar:
            return None
        is_held_to_a_schema = self.wishes.schema is not None
        written = self.layout.written if is_held_to_a_schema else ""
        return Grammar(write_grammar(self.tokenizer, self.layout, self.wishes), written)

    def new_reader(self, stops: Sequence[str]) -> Reader:
        layout = self.layout
        if layout.calls is HARMONY:
            return ChannelReader(self.tokenizer, stops, layout)
        if layout.reasoning or layout.follows_reasoning or self.wishes.tools:
            return TagReader(self.tokenizer, stops, layout, self.wishes)
        return Reader(self.tokenizer, stops, opens_text=not layout.written)

    @cached_property
    def without_schema(self) -> Self | None:
        """For finding out whether the model calls a tool, if a schema could change its mind about that.

        GPT-OSS says which it does before any content, and a turn that has begun has made its choice.
        """
        may_call_or_answer = self.wishes.tools and not self.wishes.required and self.wishes.schema is not None
        if not may_call_or_answer or self.layout.calls is HARMONY or self.layout.written:
            return None
        return replace(self, wishes=replace(self.wishes, schema=None))

    def final_answer(self, reasoning: list[int]) -> Self:
        """The turn with no call in it, going on from these tokens of reasoning, if there are any."""
        layout = Layout(self.layout.calls, follows_reasoning=bool(reasoning))
        return replace(self, prompt=self.prompt + reasoning, layout=layout, wishes=replace(self.wishes, tools=[]))
