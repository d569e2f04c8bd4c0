"""What a Whisper checkpoint becomes in a pack."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import InputError
from npu_forward.kernels.program.team import Team
from npu_forward.packs.format.manifest import BUILT_IN
from npu_forward.packs.format.writer import PackWriter
from npu_forward.packs.quantising.quantiser import quantise_projection
from npu_forward.packs.quantising.recipe import ProjectionRecipe, Recipe, Shapes, TableRecipe, write_uncalibrated
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.runtime.models.calibration import CalibrationText
from npu_forward.runtime.models.whisper.config import TAPS, WINDOW_POSITIONS, WhisperConfig, describe

_BLOCK_ROWS = 1024
_UNBIASED = ("k_proj", "embed_tokens")


def _relative(sizes: NDArray[np.floating]) -> NDArray[np.floating]:
    """Divided by their mean, and never so small that a dead channel gets an extreme smoothing factor."""
    return np.maximum(sizes / (sizes.mean() or 1), 0.01)


@dataclass(frozen=True)
class ConvolutionRecipe:
    """A projection whose input is `TAPS` consecutive frames."""

    name: str
    source: str
    channels: int
    outputs: int

    def shapes(self) -> Shapes:
        return {f"{self.source}.weight": (self.outputs, self.channels, TAPS), f"{self.source}.bias": (self.outputs,)}

    def write(self, checkpoint: Checkpoint, writer: PackWriter, team: Team) -> None:
        matrix = checkpoint.floats(f"{self.source}.weight").transpose(0, 2, 1).reshape(self.outputs, -1)
        bias = checkpoint.floats(f"{self.source}.bias")
        writer.add_tensors(quantise_projection(team, self.name, [matrix], matrix.shape, bias))


@dataclass(frozen=True)
class NormedRecipe:
    """Linear layers behind one LayerNorm, fused along their outputs.

    The norm's bias goes through the float weights into the projection's bias, so it is never rounded. Its gain
    stands in for each input channel's size, which gives a smoothing vector without any calibration audio.
    """

    name: str
    inputs: int
    norm: str
    layers: dict[str, int]  # the checkpoint's name, without ".weight", and the number of outputs
    # Whether the mean row is taken out. That moves all logits alike, and Whisper's embeddings are mostly their mean.
    centred: bool = False

    def shapes(self) -> Shapes:
        shapes: Shapes = {f"{self.norm}.weight": (self.inputs,), f"{self.norm}.bias": (self.inputs,)}
        shapes |= {f"{layer}.weight": (rows, self.inputs) for layer, rows in self.layers.items()}
        shapes |= {f"{layer}.bias": (rows,) for layer, rows in self.layers.items() if not layer.endswith(_UNBIASED)}
        return shapes

    def write(self, checkpoint: Checkpoint, writer: PackWriter, team: Team) -> None:
        gain, shift = checkpoint.floats(f"{self.norm}.weight"), checkpoint.floats(f"{self.norm}.bias")
        own_biases = [
            checkpoint.floats(f"{layer}.bias") if f"{layer}.bias" in self.shapes() else np.zeros(rows, np.float32)
            for layer, rows in self.layers.items()
        ]
        outputs, centre = sum(self.layers.values()), np.zeros(self.inputs, np.float32)
        if self.centred:
            centre += sum(block.sum(axis=0) for block in self._blocks(checkpoint, 0)) / outputs
        shifts, squares = [], np.zeros(self.inputs)
        for block in self._blocks(checkpoint, centre):
            shifts.append((block * shift).sum(axis=1, dtype=np.float64))
            squares += np.square(block).sum(axis=0)
        bias = (np.concatenate(own_biases) + np.concatenate(shifts)).astype(np.float32)
        smoothing = np.sqrt(_relative(np.abs(gain)) / _relative(np.sqrt(squares))).astype(np.float32)
        blocks = self._blocks(checkpoint, centre)
        writer.add_tensors(quantise_projection(team, self.name, blocks, (outputs, self.inputs), bias, smoothing))
        writer.add_tensors({f"{self.name}.gain": gain})

    def _blocks(self, checkpoint: Checkpoint, centre: NDArray[np.float32] | float) -> Iterator[NDArray[np.float32]]:
        for layer, rows in self.layers.items():
            for first in range(0, rows, _BLOCK_ROWS):
                yield checkpoint.floats(f"{layer}.weight", slice(first, min(first + _BLOCK_ROWS, rows))) - centre


def _layer_recipes(whisper: WhisperConfig, stack: str, index: int) -> list[Recipe]:
    name, source, width = f"{stack}.{index}", f"model.{stack}.layers.{index}", whisper.d_model
    inner = whisper.encoder_ffn_dim if stack == "encoder" else whisper.decoder_ffn_dim

    def parts(attention: str, letters: str) -> dict[str, int]:
        return {f"{source}.{attention}.{letter}_proj": width for letter in letters}

    recipes: list[Recipe] = [
        NormedRecipe(f"{name}.attn_qkv", width, f"{source}.self_attn_layer_norm", parts("self_attn", "qkv")),
        ProjectionRecipe(f"{name}.attn_out", width, {f"{source}.self_attn.out_proj": width}, has_bias=True),
        NormedRecipe(f"{name}.ffn_up", width, f"{source}.final_layer_norm", {f"{source}.fc1": inner}),
        ProjectionRecipe(f"{name}.ffn_down", inner, {f"{source}.fc2": width}, has_bias=True),
    ]
    if stack == "decoder":
        recipes += [
            NormedRecipe(f"{name}.cross_q", width, f"{source}.encoder_attn_layer_norm", parts("encoder_attn", "q")),
            NormedRecipe(f"{name}.cross_kv", width, "model.encoder.layer_norm", parts("encoder_attn", "kv")),
            ProjectionRecipe(f"{name}.cross_out", width, {f"{source}.encoder_attn.out_proj": width}, has_bias=True),
        ]
    return recipes


def speech_recipes(whisper: WhisperConfig) -> list[Recipe]:
    width, embedding = whisper.d_model, "model.decoder.embed_tokens"
    recipes: list[Recipe] = [
        ConvolutionRecipe("encoder.conv1", "model.encoder.conv1", whisper.num_mel_bins, width),
        ConvolutionRecipe("encoder.conv2", "model.encoder.conv2", width, width),
    ]
    for stack, layers, positions in (
        ("encoder", whisper.encoder_layers, WINDOW_POSITIONS),
        ("decoder", whisper.decoder_layers, whisper.max_target_positions),
    ):
        recipes.append(TableRecipe(f"{stack}.positions", f"model.{stack}.embed_positions.weight", positions, width))
        recipes += [recipe for index in range(layers) for recipe in _layer_recipes(whisper, stack, index)]
    return [
        *recipes,
        NormedRecipe("head", width, "model.decoder.layer_norm", {embedding: whisper.vocab_size}, centred=True),
        TableRecipe("embedding", f"{embedding}.weight", whisper.vocab_size, width),
    ]


def convert(checkpoint: Checkpoint, writer: PackWriter, team: Team, weights: str, text: CalibrationText) -> None:
    if weights != "int8" or text.name != BUILT_IN:
        raise InputError("speech models are imported as int8 only, and take no calibration text")
    write_uncalibrated(checkpoint, speech_recipes(describe(checkpoint.config)), ["proj_out.weight"], writer, team)
