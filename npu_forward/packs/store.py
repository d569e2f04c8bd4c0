"""The folder where imported models are kept."""

import hashlib
import re
from pathlib import Path

from npu_forward.errors import ModelError
from npu_forward.packs.format.manifest import is_pack
from npu_forward.packs.format.writer import discard, locked
from npu_forward.packs.readers.sources import ModelSource, source_of
from npu_forward.paths import user_path


class Store:
    def __init__(self, home: Path) -> None:
        self.folder = (user_path(home) / "packs").resolve()

    def place_for(self, source: ModelSource, weights: str) -> Path:
        readable = re.sub(r"[^\w.-]+", "-", Path(source.name).name, flags=re.ASCII).strip(".-")[:64] or "model"
        digest = hashlib.sha256(source.name.encode(errors="surrogateescape")).hexdigest()[:8]
        return self.folder / f"{readable}-{digest}-{weights}"

    def packs(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("[!.]*") if is_pack(path))

    def find(self, name: str) -> Path:
        """A pack by its path, its name in the store, or the model that it was imported from."""
        for path in (user_path(name), self.folder / name):
            if is_pack(path):
                return path
        stem = self.place_for(source_of(name), "").name
        matches = [path for path in self.packs() if path.name.startswith(stem)]
        if len(matches) > 1:
            raise ModelError(f"{name} has several packs; name one of {', '.join(path.name for path in matches)}")
        if not matches:
            raise ModelError(f"{name} is not a pack; `npu-kit list` shows the imported ones")
        return matches[0]

    def remove(self, name: str) -> Path:
        folder = self.find(name).resolve()
        if folder.parent != self.folder:
            raise ModelError(f"{folder} is not in the store ({self.folder}), so it is left alone")
        with locked(folder):
            discard(folder)
        return folder
