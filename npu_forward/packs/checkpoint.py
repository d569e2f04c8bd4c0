"""Reads a Hugging Face checkpoint folder, a few rows at a time. Nothing in it is ever run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from npu_forward.errors import ModelError
from npu_forward.packs.manifest import read_json
from npu_forward.packs.pack import CHAT_TEMPLATE, TOKENIZER

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / "config.json").is_file():
            raise ModelError(f"{folder} is neither a checkpoint nor a pack: it has no config.json")
        self.config = read_json(folder / "config.json")
        self.generation_config = self._optional_json("generation_config.json")
        self._tokenizer_config = self._optional_json("tokenizer_config.json")
        self._files: dict[str, Path] = {}
        for path in self._weight_files():
            with _opened(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)

    @property
    def names(self) -> set[str]:
        return set(self._files)

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._files:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        with _opened(self._files[name]) as file:
            tensor = file.get_slice(name)
            found, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
        if dtype not in ("BF16", "F16", "F32"):
            raise ModelError(f"{name} is stored as {dtype}; use a bfloat16, float16 or float32 checkpoint")
        if found != shape:
            raise ModelError(f"{name} has shape {found}, where config.json implies {shape}")

    def stored(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Rows of a tensor, in the checkpoint's own float type."""
        with _opened(self._files[name]) as file:  # closed each time, so that mapped pages do not pile up
            values: NDArray[Any] = file.get_slice(name)[rows]
        return values

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        values = self.stored(name, rows).astype(np.float32)
        if not np.isfinite(values).all():
            raise ModelError(f"{name} holds NaN or infinite values; the checkpoint is damaged")
        return values

    def texts(self) -> dict[str, str]:
        """The tokenizer and the chat template, under their names in a pack. Either may be absent."""
        texts = {
            name: (self.folder / name).read_text("utf-8-sig")
            for name in (TOKENIZER, CHAT_TEMPLATE)
            if (self.folder / name).is_file()
        }
        template = self._tokenizer_config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        return {CHAT_TEMPLATE: template} | texts if template else texts

    def special_tokens(self) -> dict[str, str]:
        entries = self._optional_json("special_tokens_map.json") | self._tokenizer_config
        tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in entries.items()}
        return {key: text for key, text in tokens.items() if key.endswith("_token") and isinstance(text, str)}

    def _optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}

    def _weight_files(self) -> list[Path]:
        if (self.folder / WEIGHTS).is_file():
            return [self.folder / WEIGHTS]
        if shards := self._optional_json(INDEX).get("weight_map"):
            return [self.folder / Path(name).name for name in sorted(set(shards.values()))]
        raise ModelError(f"{self.folder} has no {WEIGHTS}; pickled weights are never loaded, as they can run code")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path} ({error}); download it again") from None
