"""The text that an import calibrates on: the built-in one, or the user's."""

import hashlib
import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Self

from npu_forward.errors import InputError
from npu_forward.packs.format.manifest import BUILT_IN
from npu_forward.paths import user_path


@dataclass(frozen=True)
class CalibrationText:
    name: str  # as the manifest records it
    text: str
    chats: list[list[dict[str, str]]]

    @classmethod
    def read(cls, path: Path | None) -> Self:
        if path is None:
            text, chats = (files(__package__).joinpath(name).read_text("utf-8") for name in ("text.txt", "chats.json"))
            return cls(BUILT_IN, text, json.loads(chats))
        try:
            text = user_path(path).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read {path} as UTF-8 text for calibration: {error}") from None
        return cls(hashlib.sha256(text.encode()).hexdigest(), text, [])
