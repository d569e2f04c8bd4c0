"""From a checkpoint on disk to a pack on disk."""

from contextlib import closing
from pathlib import Path
from typing import Any

from npu_forward.kernels.program.team import Team
from npu_forward.log import logger
from npu_forward.machine import usable_cores
from npu_forward.packs.format.manifest import Source, format_version_for
from npu_forward.packs.format.provenance import write_provenance
from npu_forward.packs.format.writer import writing
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.packs.readers.folder import read_folder
from npu_forward.runtime.models.calibration import CalibrationText
from npu_forward.runtime.models.kinds import kind_of
from npu_forward.weight_formats import WeightType


def check_config(config: dict[str, Any]) -> None:
    """Refuses what could not be imported, before its weights are downloaded."""
    kind_of(config).describe(config)


def read_checkpoint(path: Path) -> Checkpoint:
    if path.is_dir():
        return read_folder(path)
    from npu_forward.packs.readers.gguf.reader import read_gguf

    return read_gguf(path)


def write_pack(
    checkpoint: Checkpoint,
    source: Source,
    content: str,
    weights: WeightType,
    text: CalibrationText,
    folder: Path,
    replaces: bool,
) -> None:
    """`folder` must be locked. `content` is the digest of the checkpoint's files."""
    with writing(folder, replaces) as writer, closing(Team(usable_cores())) as team:
        calibration = kind_of(checkpoint.config).convert(checkpoint, writer, team, weights, text)
        for name, file_text in checkpoint.texts.items():
            writer.add_text(name, file_text)
        writer.finish(
            format_version=format_version_for(weights),
            source=source,
            weights=weights,
            calibration=calibration,
            config=checkpoint.config,
            generation_config=checkpoint.generation_config,
            special_tokens=checkpoint.special_tokens,
        )
        write_provenance(writer.folder, content)
    logger().info("imported", model=source.name, pack=str(folder))
