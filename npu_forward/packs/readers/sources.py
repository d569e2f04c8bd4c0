"""Where a checkpoint comes from: a folder or a GGUF file, here or on the Hugging Face hub."""

import glob
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_forward.errors import ModelError
from npu_forward.packs.format.names import TOKENIZER
from npu_forward.packs.readers.folder import CONFIG, DESCRIPTIONS, TOKENIZER_PARTS, read_config, weight_names
from npu_forward.paths import user_path

ConfigCheck = Callable[[dict[str, Any]], None]
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:\w[^:]*)?")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class DownloadError(ModelError):
    """The hub did not deliver."""


def gguf_parts(name: str) -> list[str]:
    """All files of the model that a GGUF file is, or is any one part of."""
    match = _SPLIT.fullmatch(name)
    if match is None:
        return [name]
    stem, total = match.groups()
    return [f"{stem}-{part:05}-of-{total}.gguf" for part in range(1, max(int(total), 1) + 1)]


def _descriptions_for(folder: Path) -> list[str]:
    return DESCRIPTIONS if (folder / TOKENIZER).is_file() else DESCRIPTIONS + TOKENIZER_PARTS


def checkpoint_files(path: Path) -> list[Path]:
    """The files of a checkpoint folder, or the parts of a GGUF file."""
    if path.is_dir():
        files = [path / name for name in _descriptions_for(path)]
        files += sorted(path.glob("*.safetensors"))
    else:
        files = [Path(part) for part in gguf_parts(str(path))]
    return [file for file in files if file.is_file()]


@dataclass(frozen=True)
class LocalSource:
    name: str  # the absolute path

    def known_revision(self) -> str | None:
        """None if the source has gone: its pack still runs."""
        path = Path(self.name)
        if not path.exists():
            return None
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in checkpoint_files(path)]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]

    def fetch(self, _check: ConfigCheck | None = None) -> tuple[Path, str]:
        """The checkpoint's folder or file, and its revision."""
        revision = self.known_revision()
        if revision is None:
            raise ModelError(f"{self.name} does not exist, and is not a Hugging Face id of the form owner/name")
        return Path(self.name), revision


@dataclass(frozen=True)
class HubSource:
    name: str  # "owner/name", or "owner/name:file.gguf"

    @property
    def _repository(self) -> str:
        return self.name.partition(":")[0]

    def known_revision(self) -> str | None:
        """The commit that the hub's local cache last saw. Asks no network."""
        from huggingface_hub.constants import HF_HUB_CACHE

        reference = Path(HF_HUB_CACHE, f"models--{self._repository.replace('/', '--')}", "refs", "main")
        return reference.read_text().strip() if reference.is_file() else None

    def fetch(self, check: ConfigCheck | None = None) -> tuple[Path, str]:
        """`check` sees the config before any weights are downloaded."""
        if file := self.name.partition(":")[2]:
            if not file.endswith(".gguf"):
                raise ModelError(f"{self.name} does not name a GGUF file; write {self._repository}:FILE.gguf")
            folder = self._download(gguf_parts(file))
            if not (folder / file).is_file():
                raise ModelError(f"{self._repository} has no file {file}; check the spelling")
            return folder / file, folder.name
        folder = self._download(DESCRIPTIONS)
        if not any(folder.glob(f"*{CONFIG}")):
            raise ModelError(f"{self.name} has no {CONFIG}; for a GGUF file in it, write {self.name}:FILE.gguf")
        if check:
            check(read_config(folder))
        folder = self._download(_descriptions_for(folder) + weight_names(folder))
        return folder, folder.name

    def _download(self, files: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(snapshot_download(self._repository, allow_patterns=[glob.escape(file) for file in files]))
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            raise DownloadError(self._explain(cause or error)) from None

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return f"{self._repository} is gated; accept its terms on huggingface.co, then run `hf auth login`"
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            return f"{self.name} is not a folder, and the hub shows no such model; check the spelling and your access"
        reason = str(error).partition("\n")[0]
        return f"cannot download {self.name} ({reason}); check the network, or give a local folder"


ModelSource = LocalSource | HubSource


def source_of(model: str | os.PathLike[str]) -> ModelSource:
    path = user_path(model)
    is_file_name = path.suffix == ".gguf" and ":" not in str(model)
    if isinstance(model, str) and not is_file_name and not path.exists() and _HUB_NAME.fullmatch(model):
        return HubSource(model)
    if path.is_file() or is_file_name:  # a link's own name counts: the hub's cache keeps files under their hashes
        return LocalSource(gguf_parts(str(path.parent.resolve() / path.name))[0])
    return LocalSource(str(path.resolve()))
