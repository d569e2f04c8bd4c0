"""Where a checkpoint comes from: a folder, or the Hugging Face hub."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from npu_forward.errors import ModelError
from npu_forward.packs.checkpoint import INDEX, WEIGHTS

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = [
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "chat_template.jinja", WEIGHTS, INDEX, "model-*.safetensors"),
]


@dataclass(frozen=True)
class FolderSource:
    name: str  # the absolute path

    def known_revision(self) -> str | None:
        """None if the folder has gone: its pack still runs."""
        folder = Path(self.name)
        if not folder.is_dir():
            return None
        files = [path for path in sorted(folder.iterdir()) if path.suffix in (".json", ".jinja", ".safetensors")]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file()]
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]

    def fetch(self) -> tuple[Path, str]:
        """The checkpoint's folder and its revision."""
        revision = self.known_revision()
        if revision is None:
            raise ModelError(f"{self.name} is neither a folder nor a Hugging Face id of the form owner/name")
        return Path(self.name), revision


@dataclass(frozen=True)
class HubSource:
    name: str

    def known_revision(self) -> str | None:
        """The commit that the hub's local cache last saw. Asks no network."""
        from huggingface_hub.constants import HF_HUB_CACHE

        reference = Path(HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}", "refs", "main")
        return reference.read_text().strip() if reference.is_file() else None

    def fetch(self) -> tuple[Path, str]:
        from huggingface_hub import errors, snapshot_download

        try:
            folder = Path(snapshot_download(self.name, allow_patterns=_HUB_FILES))
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            raise ModelError(self._explain(cause or error)) from None
        return folder, folder.name

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated; accept its terms on huggingface.co, then run `hf auth login`"
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            return f"{self.name} is not a folder, and the hub shows no such model; check the spelling and your access"
        reason = str(error).partition("\n")[0]
        return f"cannot download {self.name} ({reason}); check the network, or give a local folder"


ModelSource = FolderSource | HubSource


def source_of(model: str | os.PathLike[str]) -> ModelSource:
    path = Path(model).expanduser()
    if isinstance(model, str) and not path.exists() and _HUB_ID.fullmatch(model):
        return HubSource(model)
    return FolderSource(str(path.resolve()))
