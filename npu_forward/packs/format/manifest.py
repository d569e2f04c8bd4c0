"""A pack's `manifest.json`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, ValidationError

from npu_forward.errors import ModelError, first_problem
from npu_forward.kernels.backends.contract import STANDARD_FAMILIES, KernelFamily
from npu_forward.packs.format.names import MANIFEST
from npu_forward.weight_formats import WeightType

FORMAT_VERSION = 2  # adds 5 and 6 bits, activation limits, and embeddings in int8
BUILT_IN = "built-in"
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]  # never a path out of the pack


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Source(_Strict):
    name: str  # a hub id or an absolute path
    revision: str  # a hub commit, or a digest of the files' names, sizes and times


class FileEntry(_Strict):
    size: int
    sha256: str


class FamilyEntry(_Strict):
    rows: PositiveInt
    physical_rows: PositiveInt


class Calibration(_Strict):
    text: str  # `BUILT_IN`, or the SHA-256 of the user's text
    tokens: int


class Manifest(_Strict):
    format: Literal["npu-forward-pack"] = "npu-forward-pack"
    format_version: int = FORMAT_VERSION
    source: Source
    weights: WeightType
    calibration: Calibration | None = None
    tile_order: Literal["n64-k4"] = "n64-k4"
    kernel_families: list[FamilyEntry] = Field(
        default=[FamilyEntry(rows=family.rows, physical_rows=family.physical_rows) for family in STANDARD_FAMILIES],
        min_length=1,
    )
    config: dict[str, Any]  # the checkpoint's config.json
    generation_config: dict[str, Any]
    special_tokens: dict[str, str]  # "eos_token" and the like, which chat templates use
    files: dict[FileName, FileEntry]

    @property
    def families(self) -> tuple[KernelFamily, ...]:
        ordered = sorted(self.kernel_families, key=lambda family: family.rows)
        return tuple(KernelFamily(family.rows, max(family.rows, family.physical_rows)) for family in ordered)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.values())


def format_version_for(weights: WeightType) -> int:
    """An int8 pack holds nothing that format 1 lacks, so earlier releases can open it too."""
    return 1 if weights == "int8" else FORMAT_VERSION


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def is_pack(folder: Path) -> bool:
    """Whether a folder is meant as a pack, sound or not."""
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


def read_manifest(folder: Path) -> Manifest:
    content = read_json(folder / MANIFEST)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ModelError(
            f"{folder} has pack format {version}, and this release reads up to {FORMAT_VERSION}; upgrade npu-forward"
        )
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        raise ModelError(f"{folder / MANIFEST} is not a pack's manifest ({first_problem(error)})") from None
