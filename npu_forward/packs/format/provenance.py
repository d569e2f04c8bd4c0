"""A pack's `provenance.json`: digests of its manifest and of the checkpoint that it was made from.

The first packs of format 1 do not have this file, and open without it.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from npu_forward.errors import ModelError
from npu_forward.files import write_whole
from npu_forward.packs.format.manifest import read_json
from npu_forward.packs.format.names import MANIFEST, PROVENANCE

_EDITABLE = ("kernel_families",)  # fields of the manifest that its digest leaves out, as they change no answer


class Provenance(BaseModel):
    manifest: str
    content: str
    revision: str | None = None  # a later one than the manifest's, that was found to have the same content


def digest_of_files(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def _digest_of_manifest(folder: Path) -> str:
    fields = {name: value for name, value in read_json(folder / MANIFEST).items() if name not in _EDITABLE}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def read_provenance(folder: Path) -> Provenance | None:
    if not (folder / PROVENANCE).exists():
        return None
    try:
        return Provenance.model_validate(read_json(folder / PROVENANCE))
    except ValidationError:
        raise ModelError(f"{folder / PROVENANCE} is damaged; import the model again") from None


def write_provenance(folder: Path, content: str) -> None:
    """The manifest must have been written."""
    _write(folder, Provenance(manifest=_digest_of_manifest(folder), content=content))


def note_revision(folder: Path, provenance: Provenance, revision: str) -> None:
    with contextlib.suppress(OSError):  # then the content is compared again next time
        _write(folder, provenance.model_copy(update={"revision": revision}))


def verify_manifest(folder: Path) -> None:
    provenance = read_provenance(folder)
    if provenance and provenance.manifest != _digest_of_manifest(folder):
        raise ModelError(f"{folder / MANIFEST} has been changed since the import; import the model again")


def _write(folder: Path, provenance: Provenance) -> None:
    write_whole(folder / PROVENANCE, provenance.model_dump_json(indent=1).encode())
