"""What can be asked of a language model, in no API's dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npu_forward.runtime.options import GenerationOptions
from npu_forward.runtime.text.chat_encoder import Message

type Schema = dict[str, Any]
NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


class Tool(NamedTuple):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False  # its arguments must fit even when the call is the model's own choice


@dataclass(frozen=True)
class Wishes:
    """What an assistant's turn may or must hold."""

    tools: list[Tool] = field(default_factory=list)  # that the prompt shows
    required: list[Tool] = field(default_factory=list)  # if any, the answer must call one of these
    parallel: bool = True
    schema: Schema | None = None  # of the content of an answer that makes no call
    is_strict: bool = False  # a keyword of the schema that cannot be enforced is refused, and not skipped

    @property
    def needs_grammar(self) -> bool:
        return bool(self.required) or self.schema is not None or any(tool.strict for tool in self.tools)


@dataclass(frozen=True)
class Conversation:
    """Messages have transformers' shape, with text for content. A call is {"id", "function": {"name", "arguments"}}."""

    messages: Sequence[Message]
    wishes: Wishes = field(default_factory=Wishes)
    reasoning_effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continues: bool | None = None  # whether the last message goes on; by default, if it is the assistant's text


type Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[Prompt]
    options: GenerationOptions = field(default_factory=GenerationOptions)
    choices: int = 1  # answers to each prompt
    logprobs: int | None = None  # report each token's, and this many alternatives
    prompt_logprobs: bool = False  # do so for the prompts too
    is_streamed: bool = False  # another process must send its tokens as they come
