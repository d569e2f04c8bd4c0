"""npu-kit's commands for packs."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from npu_forward.errors import ModelError
from npu_forward.settings import read_settings
from npu_forward.tools.command import LogFormat
from npu_forward.weight_formats import WeightChoice

if TYPE_CHECKING:
    from npu_forward.packs.store import Store

PackName = Annotated[str, Parameter(help="A pack's folder, its name in the store, or the model it was imported from.")]


def _store() -> "Store":
    from npu_forward.packs.store import Store

    return Store(read_settings().home)


def import_(
    model: str,
    /,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    weights: WeightChoice = "auto",
    calibration: Path | None = None,
    log_format: LogFormat = "text",
) -> None:
    """Import a model, and print its pack's folder.

    Parameters
    ----------
    model
        A Hugging Face id, a checkpoint folder, a .gguf file, or owner/name:file.gguf on the hub.
    output
        A new or empty folder for the pack. Default: the store.
    weights
        Fewer bits make a pack smaller, faster and less accurate. int4 takes longest to import.
        auto takes the type of a pack that is in the store, or else as a rule int6.
    calibration
        A UTF-8 text like those that the model will meet. Default: built-in prose, code and chats.
    """
    from npu_forward.runtime.importing.importer import import_model

    print(import_model(model, weights, output, calibration))


def list_(*, log_format: LogFormat = "text") -> None:
    """List the packs in the store."""
    from npu_forward.packs.format.manifest import read_manifest

    for folder in _store().packs():
        try:
            manifest = read_manifest(folder)
            print(f"{folder.name}\t{manifest.weights}\t{manifest.size / 1e6:.0f} MB\t{manifest.source.name}")
        except ModelError as error:
            print(f"{folder.name}\tunreadable: {error}")


def inspect(pack: PackName, /, *, log_format: LogFormat = "text") -> None:
    """Print a pack's manifest as JSON."""
    from npu_forward.packs.format.manifest import read_manifest

    folder = _store().find(pack)
    manifest = read_manifest(folder)
    print(json.dumps({"folder": str(folder), "bytes": manifest.size, **manifest.model_dump()}, indent=2))


def verify(pack: PackName, /, *, log_format: LogFormat = "text") -> None:
    """Check every file of a pack against its checksum."""
    from npu_forward.packs.format.pack import Pack

    opened = Pack(_store().find(pack))
    opened.verify()
    print(f"{opened.folder}: all {len(opened.manifest.files)} files match their checksums")


def remove(pack: PackName, /, *, log_format: LogFormat = "text") -> None:
    """Delete a pack from the store. Nothing outside the store is ever deleted."""
    print(f"removed {_store().remove(pack)}")
