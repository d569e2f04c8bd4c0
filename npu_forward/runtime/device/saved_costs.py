"""Launch costs on disk, so that a short-lived process starts with the right plan."""

import contextlib
import hashlib
import platform
import re
import time
from pathlib import Path

from pydantic import BaseModel, ValidationError

from npu_forward.files import write_whole
from npu_forward.scheduler.costs import CostBook

_MAX_AGE_SECONDS = 30 * 24 * 3600


class _Saved(BaseModel):
    setting: str
    saved_at: float
    book: CostBook


def processor_name() -> str:
    with Path("/proc/cpuinfo").open() as cpuinfo:
        match = re.search(r"^model name\s*: (.*)", cpuinfo.read(4096), re.MULTILINE)
    return match[1] if match else platform.machine()


class SavedCosts:
    def __init__(self, folder: Path, setting: str) -> None:
        """`setting` names all that the costs depend on."""
        self._setting = setting
        self.path = folder / f"{hashlib.sha256(setting.encode()).hexdigest()[:16]}.json"

    def load(self) -> CostBook:
        """An empty book, if the file is missing, damaged, old or for another setting."""
        with contextlib.suppress(OSError, ValidationError):
            saved = _Saved.model_validate_json(self.path.read_bytes())
            if saved.setting == self._setting and 0 <= time.time() - saved.saved_at < _MAX_AGE_SECONDS:
                return saved.book
        return CostBook()

    def save(self, book: CostBook) -> None:
        saved = _Saved(setting=self._setting, saved_at=time.time(), book=book)
        with contextlib.suppress(OSError):  # they can be measured again
            write_whole(self.path, saved.model_dump_json().encode())
