"""Writes a pack so that it appears whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.log import logger
from npu_forward.packs.format.manifest import FileEntry, Manifest
from npu_forward.packs.format.names import KERNELS, MANIFEST
from npu_forward.packs.format.tensor_file import serialise

_SHARD_BYTES = 64 << 20  # a shard waits in memory until it is this large


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.pack-{role}")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, written_once: bool = False) -> Iterator[None]:
    """Keep other processes from writing or removing the pack at `folder`.

    A pack that is `written_once` needs no lock from then on, so none is left lying beside it.
    """
    lock = FileLock(_beside(folder, "lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        logger().info("waiting for another import of this model")
        lock.acquire()
    except OSError as error:
        raise ModelError(f"cannot write in {folder.parent} ({error.strerror}); see NPU_FORWARD_HOME") from None
    try:
        for leftover in ("partial", "old"):  # of a writer that was killed
            shutil.rmtree(_beside(folder, leftover), ignore_errors=True)
        yield
    finally:
        if written_once and (folder / MANIFEST).exists():
            _beside(folder, "lock").unlink(missing_ok=True)
        lock.release()


def discard(folder: Path) -> None:
    """Remove a locked pack. It disappears at once, and is deleted afterwards."""
    shutil.rmtree(folder.rename(_beside(folder, "old")))


class PackWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, FileEntry] = {}
        self._waiting: dict[str, NDArray[Any]] = {}
        self._shards = 0

    def add_tensors(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        self._waiting |= tensors
        if sum(tensor.nbytes for tensor in self._waiting.values()) >= _SHARD_BYTES:
            self.end_shard()

    def add_text(self, name: str, text: str) -> None:
        self._write(name, [text.encode()])

    def end_shard(self) -> None:
        if self._waiting:
            self._write(f"weights-{self._shards:03}.safetensors", serialise(self._waiting))
            self._shards += 1
            self._waiting = {}

    def finish(self, **fields: Any) -> None:
        """Write the manifest: `fields`, and the files so far."""
        self.end_shard()
        self.add_text(MANIFEST, Manifest(files=self._files, **fields).model_dump_json(indent=1) + "\n")

    def _write(self, name: str, parts: Iterable[bytes | memoryview]) -> None:
        digest = hashlib.sha256()
        with (self.folder / name).open("wb") as file:
            for part in parts:
                digest.update(part)
                file.write(part)
            file.flush()
            os.fsync(file.fileno())
            # Writing leaves the file cached in small pages. Dropping those lets the mapping read it into huge ones.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._files[name] = FileEntry(size=file.tell(), sha256=digest.hexdigest())


@contextmanager
def writing(folder: Path, replaces: bool = True) -> Iterator[PackWriter]:
    """Build a pack out of sight, and put it in the place of the locked `folder` if the block succeeds.

    Unless it `replaces` what is there, files that have come into the folder meanwhile stay, and it fails.
    """
    partial = _beside(folder, "partial")
    try:
        partial.mkdir()
        yield PackWriter(partial)
        _sync(partial)
        if (folder / KERNELS).is_dir():  # kernels depend on shapes alone, and take a toolchain to build again
            shutil.copytree(folder / KERNELS, partial / KERNELS, symlinks=True)
        if replaces and folder.exists():
            discard(folder)
        partial.rename(folder)
        _sync(folder.parent)
    except OSError as error:
        raise ModelError(f"cannot write the pack {folder}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
