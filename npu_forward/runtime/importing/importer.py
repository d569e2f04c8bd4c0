"""From what a user calls a model to an open pack."""

import contextlib
import functools
import os
from pathlib import Path

from npu_forward.errors import InputError, ModelError
from npu_forward.log import logger
from npu_forward.packs.format.manifest import BUILT_IN, Source, is_pack, read_manifest
from npu_forward.packs.format.pack import Pack
from npu_forward.packs.format.provenance import digest_of_files, note_revision, read_provenance
from npu_forward.packs.readers.sources import DownloadError, checkpoint_files, source_of
from npu_forward.packs.store import Store
from npu_forward.paths import user_path
from npu_forward.runtime.importing.weight_choice import stored_type, type_for
from npu_forward.settings import read_settings
from npu_forward.weight_formats import WeightChoice, WeightType

Model = str | os.PathLike[str]


def _is_of_revision(folder: Path, revision: str) -> bool:
    provenance = read_provenance(folder)
    is_later_revision = provenance is not None and provenance.revision == revision
    return is_later_revision or read_manifest(folder).source.revision == revision


def _calibration_text(folder: Path) -> str:
    calibration = read_manifest(folder).calibration
    return calibration.text if calibration else BUILT_IN


def _has_content(folder: Path, checkpoint: Path, revision: str) -> bool:
    """Whether the pack was made from these bytes. A copy or a `touch` changes only the revision."""
    if _is_of_revision(folder, revision):
        return True
    provenance = read_provenance(folder)
    if provenance is None or provenance.content != digest_of_files(checkpoint_files(checkpoint)):
        return False
    note_revision(folder, provenance, revision)
    return True


def _needs_no_import(folder: Path, checkpoint: Path, revision: str, text: str) -> bool:
    try:
        pack = Pack(folder)
        if _calibration_text(folder) != text or not _has_content(folder, checkpoint, revision):
            return False
        pack.verify()
    except ModelError:
        return False
    return True


def _refuse_occupied(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not empty; choose another place for the pack")


def import_model(
    model: Model, weights: WeightChoice = "auto", output: Path | None = None, calibration: Path | None = None
) -> Path:
    """Import the newest revision into `output`, or into the store unless a sound pack of it is there."""
    # None of this is needed to open a pack, which has to be quick.
    from npu_forward.packs.format.writer import locked
    from npu_forward.runtime.importing.conversion import check_config, read_checkpoint, write_pack
    from npu_forward.runtime.models.calibration import CalibrationText

    if is_pack(user_path(model)):
        raise InputError(f"{model} is a pack already")
    source, text = source_of(model), CalibrationText.read(calibration)
    store = Store(read_settings().home)
    if output:
        output = user_path(output).resolve()
        _refuse_occupied(output)
    path, revision = source.fetch(check_config)
    checkpoint = functools.cache(lambda: read_checkpoint(path))  # a GGUF's vocabulary takes seconds to read
    if weights == "auto":
        stored = None if output else stored_type(store, source)
        weights = stored or type_for(checkpoint())
    folder = output or store.place_for(source, weights)
    with locked(folder, written_once=output is not None):
        if output:
            _refuse_occupied(folder)  # another importer may have been first
        if not _needs_no_import(folder, path, revision, text.name):
            _warn_if_calibration_is_replaced(folder, text.name)
            origin = Source(name=source.name, revision=revision)
            content = digest_of_files(checkpoint_files(path))
            write_pack(checkpoint(), origin, content, weights, text, folder, replaces=output is None)
    return folder


def _warn_if_calibration_is_replaced(folder: Path, text: str) -> None:
    with contextlib.suppress(ModelError):  # there may be no pack yet
        if text == BUILT_IN and _calibration_text(folder) != BUILT_IN:
            logger().warning("the pack that this replaces was calibrated on a text of yours; --calibration gives one")


def open_pack(model: Model, weights: WeightChoice = "auto") -> Pack:
    """A pack as it is. Anything else is imported on first use, and again when its content has changed."""
    store = Store(read_settings().home)
    for folder in (user_path(model), store.folder / model):
        if is_pack(folder):
            return Pack(folder)
    source = source_of(model)
    weight_type = stored_type(store, source) if weights == "auto" else weights
    if weight_type is None or not is_pack(store.place_for(source, weight_type)):
        return Pack(import_model(model, weights))
    folder = store.place_for(source, weight_type)
    revision = source.known_revision()
    if revision is not None and not _is_of_revision(folder, revision):
        try:
            _bring_up_to_date(folder, model, weight_type)
        except DownloadError as error:
            logger().warning(f"using the revision that was imported earlier: {error}")
    return Pack(folder)


def _bring_up_to_date(folder: Path, model: Model, weights: WeightType) -> None:
    """A pack does not keep the user's calibration text, so only the user can import such a pack again."""
    from npu_forward.runtime.importing.conversion import check_config

    if _has_content(folder, *source_of(model).fetch(check_config)):
        return
    if _calibration_text(folder) == BUILT_IN:
        import_model(model, weights)
        return
    cure = f"run `npu-kit import {model} --weights {weights} --calibration FILE`"
    if read_provenance(folder):
        raise ModelError(
            f"{model} has changed since it was calibrated on your text; {cure}, or name the old pack, {folder.name}"
        )
    logger().warning(f"{model} may have changed, but its pack is kept for its calibration; to replace it, {cure}")
