"""All that a model's text side needs, as plain data that can go to another process."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from npu_forward.packs.format.names import CHAT_TEMPLATE, TOKENIZER

if TYPE_CHECKING:
    from npu_forward.packs.format.pack import Pack


@dataclass(frozen=True)
class TextAssets:
    tokenizer: str | None  # the content of tokenizer.json
    template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # "eos_token" and the like, which templates use
    end_ids: frozenset[int] = frozenset()  # the end tokens that the model's configs name

    @classmethod
    def of(cls, pack: "Pack") -> Self:
        manifest = pack.manifest
        end_ids: set[int] = set()
        for config in (manifest.config, manifest.generation_config):
            given = config.get("eos_token_id")
            listed = given if isinstance(given, list) else [given]
            end_ids.update(token for token in listed if isinstance(token, int))
        return cls(pack.text(TOKENIZER), pack.text(CHAT_TEMPLATE), manifest.special_tokens, frozenset(end_ids))
