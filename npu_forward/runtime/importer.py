"""From what a user calls a model to an open pack."""

import os
from pathlib import Path

from npu_forward.errors import InputError, ModelError
from npu_forward.log import logger
from npu_forward.packs.manifest import BUILT_IN, is_pack, read_manifest
from npu_forward.packs.pack import Pack
from npu_forward.packs.sources import DownloadError, source_of
from npu_forward.packs.store import Store
from npu_forward.paths import user_path
from npu_forward.settings import read_settings

Model = str | os.PathLike[str]


def _is_current(folder: Path, revision: str | None) -> bool:
    return is_pack(folder) and revision in (None, read_manifest(folder).source.revision)


def _needs_no_import(folder: Path, revision: str, text: str) -> bool:
    try:
        pack = Pack(folder)
        calibration = pack.manifest.calibration
        if pack.manifest.source.revision != revision or (calibration.text if calibration else BUILT_IN) != text:
            return False
        pack.verify()
    except ModelError:
        return False
    return True


def _refuse_occupied(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty; choose another place for the pack")


def import_model(
    model: Model, weights: str = "int8", output: Path | None = None, calibration: Path | None = None
) -> Path:
    """Import the newest revision into `output`, or into the store unless a sound pack of it is there."""
    # None of this is needed to open a pack, which has to be quick.
    from npu_forward.packs.writer import locked
    from npu_forward.runtime.calibration.passages import CalibrationText
    from npu_forward.runtime.conversion import check_config, write_pack

    if is_pack(user_path(model)):
        raise InputError(f"{model} is a pack already")
    source, text = source_of(model), CalibrationText.read(calibration)
    folder = user_path(output).resolve() if output else Store(read_settings().home).place_for(source, weights)
    if output:
        _refuse_occupied(folder)
    path, revision = source.fetch(check_config)
    with locked(folder, written_once=output is not None):
        if output:
            _refuse_occupied(folder)  # another importer may have been first
        if not _needs_no_import(folder, revision, text.name):
            write_pack(path, source.name, revision, weights, text, folder, replaces=output is None)
    return folder


def open_pack(model: Model, weights: str = "int8") -> Pack:
    """A pack as it is. Anything else is imported on first use, and again when it has changed."""
    store = Store(read_settings().home)
    for folder in (user_path(model), store.folder / model):
        if is_pack(folder):
            return Pack(folder)
    source = source_of(model)
    folder = store.place_for(source, weights)
    if not _is_current(folder, source.known_revision()):
        try:
            import_model(model, weights)
        except DownloadError as error:
            if not is_pack(folder):
                raise
            logger().warning(f"using the revision that was imported earlier: {error}")
    return Pack(folder)
