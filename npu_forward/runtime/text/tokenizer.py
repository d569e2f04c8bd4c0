"""Text and chat messages to token ids."""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import tokenizers

from npu_forward.errors import InputError, ModelError
from npu_forward.packs.pack import CHAT_TEMPLATE, TOKENIZER, Pack

if TYPE_CHECKING:
    from npu_forward.runtime.text.template import ChatTemplate

Message = Mapping[str, Any]
_WAITING_FOR_A_TOOL = ("<|eom_id|>", "<|call|>")  # how Llama 3 and GPT-OSS end a turn with a call
_TURN_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # DeepSeek does not flag its own as special
_ALWAYS_TOKENISED = 1 << 17  # characters; this many take a moment, and an exact count makes a better error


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


def _with_plain_content(message: Message) -> Message:
    """Text parts joined, before special tokens are looked for, and no content as empty content."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError("each chat message must be a mapping with a role and its content")
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise InputError("a message's content must be text, or a list of text parts")
    return {**message, "content": content}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def load_tokenizer(source: str) -> Any:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"the model's {TOKENIZER} is not valid: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid UTF-8 at character {error.start}") from None
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


class Tokenizer:
    def __init__(self, pack: Pack, context: int | None = None) -> None:
        """Text that is far too long for `context` tokens is refused without being tokenised."""
        self._pack, self._context = pack, context
        source = pack.text(TOKENIZER)
        if source is None:
            raise ModelError(f"the model has no {TOKENIZER}, so it takes only token ids")
        self.source = source
        self.backend = load_tokenizer(source)
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special: dict[int, Any] = {index: token for index, token in added.items() if token.special}
        self._special_ids = {
            text: index for text, index in self.added.items() if index in self.special or _TURN_MARKER.fullmatch(text)
        }
        self._special_text = _any_of(self._special_ids)
        # Tags such as Qwen's </tool_response> steer the model, though its tokenizer does not call them special.
        tags = {index: token for index, token in added.items() if re.fullmatch("<.+>", token.content)}
        self._control = tags | self.special
        self._control_text = _any_of(token.content for token in self._control.values())
        self._nonce = secrets.token_hex(12)

    @cached_property
    def template(self) -> "ChatTemplate | None":
        from npu_forward.runtime.text.template import ChatTemplate

        source = self._pack.text(CHAT_TEMPLATE)
        return None if source is None else ChatTemplate(source, self._pack.manifest.special_tokens)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The configs' end tokens, the tokenizer's, and those with which the template ends a turn."""
        texts = [self._pack.manifest.special_tokens.get("eos_token", ""), *_WAITING_FOR_A_TOOL]
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": self._nonce}]
        try:
            chat = self.template.render({"messages": turns, "add_generation_prompt": False}) if self.template else ""
        except (InputError, ModelError):  # raw prompts need no template
            chat = ""
        if closing := self._special_text.match(chat.partition(self._nonce)[2].lstrip()):
            texts.append(closing.group())
        return configured_end_tokens(self._pack) | {
            self._special_ids[text] for text in texts if text in self._special_ids
        }

    def encode(self, text: str) -> list[int]:
        """Raw text. Special tokens in it count, and the tokenizer adds what it usually does, but no second BOS."""
        self._check_length(text)
        ids = _encode(self.backend, text, add_special_tokens=True)
        bos = self._special_ids.get(self._pack.manifest.special_tokens.get("bos_token", ""))
        if ids[:2] == [bos, bos] and len(_encode(self.backend, text, add_special_tokens=False)) < len(ids):
            return ids[1:]
        return ids

    def encode_chat(self, messages: Sequence[Message], /, **variables: Any) -> list[int]:
        """Only the template can write a special token: the same text in a message or variable stays text."""
        if self.template is None:
            raise InputError("the model has no chat template; give it raw text (--raw, or /v1/completions)")
        plain = [_with_plain_content(message) for message in messages]
        inert = [_map_strings(each, self._disguise_control) if each["role"] == "tool" else each for each in plain]
        given = variables | {"messages": inert}
        text = self.template.render(_map_strings(given, self.disguise))
        self._check_length(text)
        if self._nonce not in text:
            return _encode(self.backend, text, add_special_tokens=False)
        # Swap: the template's special tokens go under their aliases, and the messages get their text back.
        swapped = re.sub(f"{self._nonce}(\\d+)_|{self._control_text.pattern}", self._swap, text)
        tokenizer, real_ids = self._aliased
        return [real_ids.get(token, token) for token in _encode(tokenizer, swapped, add_special_tokens=False)]

    def disguise(self, text: str) -> str:
        """Text whose special tokens `encode_chat` will take as plain text."""
        return self._special_text.sub(lambda match: self._alias(self._special_ids[match.group()]), text)

    def _disguise_control(self, text: str) -> str:
        return self._control_text.sub(lambda match: self._alias(self.added[match.group()]), text)

    def _alias(self, token: int) -> str:
        return f"{self._nonce}{token}_"

    def _check_length(self, text: str) -> None:
        if self._context and len(text) > _ALWAYS_TOKENISED:
            length = len(text) - text.count(self._nonce) * len(self._alias(max(self._control, default=0)))
            if (least := length // self._longest_token) > self._context:
                raise InputError(f"the prompt has at least {least} tokens, but the context holds {self._context}")

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def _swap(self, match: re.Match[str]) -> str:
        return str(self._control[int(match[1])].content) if match[1] else self._disguise_control(match[0])

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows special tokens only by their aliases, and the real id of each alias."""
        tokenizer = load_tokenizer(self.source)
        tokenizer.add_special_tokens([token.content for token in self._control.values() if not token.special])
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(self._alias(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for index, token in self._control.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._alias(index)): index for index in self._control}


def configured_end_tokens(pack: Pack) -> frozenset[int]:
    given = [config.get("eos_token_id") for config in (pack.manifest.config, pack.manifest.generation_config)]
    lists = [ids if isinstance(ids, list) else [ids] for ids in given]
    return frozenset(token for ids in lists for token in ids if isinstance(token, int))
