"""From what a user calls a model to an open pack."""

import os
from collections.abc import Callable
from pathlib import Path

from npu_forward.errors import InputError, ModelError
from npu_forward.kernels.team import Team
from npu_forward.log import logger
from npu_forward.machine import physical_cores
from npu_forward.packs.checkpoint import Checkpoint
from npu_forward.packs.manifest import Source, is_pack, read_manifest
from npu_forward.packs.pack import Pack
from npu_forward.packs.recipe import convert
from npu_forward.packs.sources import ModelSource, source_of
from npu_forward.packs.store import Store
from npu_forward.packs.writer import PackWriter, locked, writing
from npu_forward.runtime.families import describe
from npu_forward.settings import read_settings

Model = str | os.PathLike[str]
Converter = Callable[[Checkpoint, PackWriter, Team], None]  # writes a model's tensors and texts


def convert_decoder(checkpoint: Checkpoint, writer: PackWriter, team: Team) -> None:
    decoder = describe(checkpoint.config)
    convert(checkpoint, decoder.recipes(), decoder.ignored_tensors, writer, team)


def _converter_for(checkpoint: Checkpoint) -> Converter:
    return convert_decoder


def _is_current(folder: Path, revision: str | None) -> bool:
    return is_pack(folder) and revision in (None, read_manifest(folder).source.revision)


def _write_pack(source: ModelSource, fetched: tuple[Path, str], weights: str, folder: Path) -> None:
    checkpoint = Checkpoint(fetched[0])
    with writing(folder) as writer:
        _converter_for(checkpoint)(checkpoint, writer, Team(physical_cores()))
        writer.finish(
            source=Source(name=source.name, revision=fetched[1]),
            weights=weights,
            config=checkpoint.config,
            generation_config=checkpoint.generation_config,
            special_tokens=checkpoint.special_tokens(),
        )
    logger().info("imported", model=source.name, pack=str(folder))


def _is_sound(folder: Path) -> bool:
    try:
        Pack(folder).verify()
    except ModelError:
        return False
    return True


def import_model(model: Model, weights: str = "int8", output: Path | None = None) -> Path:
    """Import the newest revision into `output`, or into the store unless a sound pack of it is there."""
    if is_pack(Path(model).expanduser()):
        raise InputError(f"{model} is a pack already")
    source = source_of(model)
    folder = output.expanduser().resolve() if output else Store(read_settings().home).place_for(source, weights)
    fetched = source.fetch()
    with locked(folder):
        if output and folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise InputError(f"{folder} exists and is not empty; choose another place for the pack")
        if not (_is_sound(folder) and _is_current(folder, fetched[1])):
            _write_pack(source, fetched, weights, folder)
    return folder


def open_pack(model: Model, weights: str = "int8") -> Pack:
    """A pack as it is. Anything else is imported on first use, and again when it has changed."""
    store = Store(read_settings().home)
    for folder in (Path(model).expanduser(), store.folder / model):
        if is_pack(folder):
            return Pack(folder)
    source = source_of(model)
    folder = store.place_for(source, weights)
    return Pack(folder if _is_current(folder, source.known_revision()) else import_model(model, weights))
