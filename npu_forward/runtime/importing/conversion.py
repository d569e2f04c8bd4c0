"""From a checkpoint on disk to a pack on disk."""

from contextlib import closing
from pathlib import Path
from typing import Any

from npu_forward.errors import InputError
from npu_forward.kernels.program.team import Team
from npu_forward.log import logger
from npu_forward.machine import usable_cores
from npu_forward.packs.format.manifest import BUILT_IN, Calibration, Source
from npu_forward.packs.format.provenance import write_provenance
from npu_forward.packs.format.writer import PackWriter, writing
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.packs.readers.folder import read_folder
from npu_forward.runtime.models.decoder.calibration.convert import convert_decoder
from npu_forward.runtime.models.decoder.calibration.passages import CalibrationText
from npu_forward.runtime.models.decoder.families import describe
from npu_forward.runtime.models.whisper.config import is_speech


def check_config(config: dict[str, Any]) -> None:
    """Refuses what could not be imported, before its weights are downloaded."""
    if not is_speech(config):
        describe(config)


def _read(path: Path) -> Checkpoint:
    if path.is_dir():
        return read_folder(path)
    from npu_forward.packs.readers.gguf.reader import read_gguf

    return read_gguf(path)


def _convert(
    checkpoint: Checkpoint, writer: PackWriter, team: Team, weights: str, text: CalibrationText
) -> Calibration | None:
    if is_speech(checkpoint.config):
        if weights != "int8" or text.name != BUILT_IN:
            raise InputError("speech models are imported as int8 only, and take no calibration text")
        from npu_forward.runtime.models.whisper.convert import convert_speech

        convert_speech(checkpoint, writer, team)
        return None
    decoder = describe(checkpoint.config)
    passages = text.passages(checkpoint, decoder, weights)
    if not passages:
        logger().warning(
            "the model has no tokenizer.json, so its pack is not calibrated and takes only token ids;"
            " transformers' save_pretrained writes one"
        )
    convert_decoder(checkpoint, decoder, writer, team, passages, four_bits=weights == "int4")
    return Calibration(text=text.name, tokens=sum(map(len, passages))) if passages else None


def write_pack(
    path: Path, source: Source, content: str, weights: str, text: CalibrationText, folder: Path, replaces: bool
) -> None:
    """`folder` must be locked. `content` is the digest of the checkpoint's files."""
    checkpoint = _read(path)
    with writing(folder, replaces) as writer, closing(Team(usable_cores())) as team:
        calibration = _convert(checkpoint, writer, team, weights, text)
        for name, file_text in checkpoint.texts.items():
            writer.add_text(name, file_text)
        writer.finish(
            source=source,
            weights=weights,
            calibration=calibration,
            config=checkpoint.config,
            generation_config=checkpoint.generation_config,
            special_tokens=checkpoint.special_tokens,
        )
        write_provenance(writer.folder, content)
    logger().info("imported", model=source.name, pack=str(folder))
