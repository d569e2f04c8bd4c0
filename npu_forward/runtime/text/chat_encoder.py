"""Chat messages to token ids, in such a way that only the template can write a special token.

A mark that no user can guess is put into each special token's text in the messages, so the template's own tokens are
the only whole ones in what it renders. Those are then spelled by aliases, and all the rest is encoded as plain text.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import tokenizers

from npu_forward.errors import InputError, ModelError
from npu_forward.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from npu_forward.runtime.text.template import ChatTemplate

type Message = Mapping[str, Any]

_WAITING_FOR_A_TOOL = ("<|eom_id|>", "<|call|>")  # how Llama 3 and GPT-OSS end a turn with a call
_HARMONY_END_OF_TURN, _HARMONY_END_OF_MESSAGE = "<|return|>", "<|end|>"
_TURN_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # DeepSeek does not flag its own as special


class Markup(str):
    """Text in a message whose special tokens count. Pass any part that a user wrote through `disguise`."""


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return value if isinstance(value, Markup) else change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(member, change) for member in value]
    return value


def _any_of(texts: Iterable[str]) -> str:
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _first_character_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the texts, wherever the rest of it follows."""
    rests: dict[str, list[str]] = {}
    for text in texts:
        rests.setdefault(text[0], []).append(re.escape(text[1:]))
    branches = [f"{re.escape(first)}(?={'|'.join(endings)})" for first, endings in rests.items()]
    return re.compile("|".join(branches) or "(?!)")


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._mark, self._alias_prefix = secrets.token_hex(6), secrets.token_hex(12)
        self._reserved = {
            text: index
            for text, index in tokenizer.added.items()
            if index in tokenizer.special or _TURN_MARKER.fullmatch(text)
        }
        control = [token.content for token in tokenizer.control.values()]
        self._reserved_start = _first_character_of(self._reserved)
        self._control_start = _first_character_of(control)
        self._whole_control = re.compile(f"(?:{_any_of(control)})(?!{self._mark})")

    @cached_property
    def template(self) -> "ChatTemplate":
        from npu_forward.runtime.text.template import ChatTemplate  # Jinja is slow to import

        assets = self.tokenizer.assets
        if assets.template is None:
            raise InputError("the model has no chat template; give it raw text (--raw, or /v1/completions)")
        return ChatTemplate(assets.template, assets.special_tokens)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The configs' end tokens, the tokenizer's, and those with which the template ends a turn."""
        assets = self.tokenizer.assets
        texts = [assets.special_tokens.get("eos_token", ""), *_WAITING_FOR_A_TOOL, self._end_of_turn()]
        ends = assets.end_ids | {self._reserved[text] for text in texts if text in self._reserved}
        if _HARMONY_END_OF_TURN in self._reserved and _HARMONY_END_OF_MESSAGE in self._reserved:
            # GPT-OSS ends its reasoning with <|end|> and goes on, whatever a template closes past turns with.
            return ends - {self._reserved[_HARMONY_END_OF_MESSAGE]} | {self._reserved[_HARMONY_END_OF_TURN]}
        return ends

    def encode(self, messages: Sequence[Message], variables: Mapping[str, Any], continues: bool = False) -> list[int]:
        """The prompt for a new assistant turn or, if it `continues`, for the rest of the last message."""
        inert = [_map_strings(each, self._disguise_control) if each["role"] == "tool" else each for each in messages]
        given = _map_strings({**variables, "messages": inert}, self.disguise)
        text = self._render_unfinished(given) if continues else self.template.render(given)
        if self._mark not in text:
            return self.tokenizer.encode_bare(text)
        self.tokenizer.check(text.replace(self._mark, ""))
        spelled = self._whole_control.sub(lambda match: self._alias(self.tokenizer.added[match[0]]), text)
        literal, real_ids = self._aliased
        ids = literal.encode(spelled.replace(self._mark, ""), add_special_tokens=False, encode_special_tokens=True).ids
        return [real_ids.get(token, token) for token in ids]

    def disguise(self, text: str) -> str:
        """Text whose special tokens `encode` will take as plain text."""
        return self._reserved_start.sub(rf"\g<0>{self._mark}", text)

    def _disguise_control(self, text: str) -> str:
        return self._control_start.sub(rf"\g<0>{self._mark}", text)

    def _render_unfinished(self, variables: Mapping[str, Any]) -> str:
        """What the template writes, up to the end of the last message's content."""
        *earlier, last = variables["messages"]
        ending = secrets.token_hex(12)
        messages = [*earlier, {**last, "content": last["content"] + ending}]
        text = self.template.render({**variables, "messages": messages, "add_generation_prompt": False})
        if ending not in text:
            raise InputError("this model's chat template leaves out the last message, so it cannot be continued")
        return text.partition(ending)[0]

    def _end_of_turn(self) -> str:
        """The special token that the template writes right after an assistant's text, if there is one."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": self._mark}]
        try:
            chat = self.template.render({"messages": turns, "add_generation_prompt": False})
        except (InputError, ModelError):  # raw prompts need no template
            return ""
        closing = re.match(_any_of(self._reserved), chat.partition(self._mark)[2].lstrip())
        return closing[0] if closing else ""

    def _alias(self, token: int) -> str:
        return f"{self._alias_prefix}{token}_"

    @cached_property
    def _aliased(self) -> tuple[tokenizers.CompiledTokenizer, dict[int | None, int]]:
        """A tokenizer that knows control tokens by their aliases, and the real id of each alias."""
        control = self.tokenizer.control
        literal = self.tokenizer.literal_with(
            tokenizers.AddedToken(self._alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for index, token in control.items()
        )
        return literal, {literal.token_to_id(self._alias(index)): index for index in control}
