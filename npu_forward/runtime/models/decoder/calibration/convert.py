"""Converts a decoder layer by layer, so that memory holds one layer and the text's hidden states at a time."""

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.buffers import padded
from npu_forward.kernels.program.steps import Program
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.steps.projection import Input
from npu_forward.log import logger
from npu_forward.packs.format.manifest import Calibration
from npu_forward.packs.format.pack import Tensors, rotation_of, rotation_parts
from npu_forward.packs.format.writer import PackWriter
from npu_forward.packs.quantising.quantiser import hartley_matrix
from npu_forward.packs.quantising.recipe import ProjectionRecipe, check_tensors
from npu_forward.packs.quantising.statistics import InputStatistics
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.progress import track
from npu_forward.runtime.cache.pages import KvStore, PagePool, blocks_for
from npu_forward.runtime.models.calibration import CalibrationText
from npu_forward.runtime.models.decoder.attention import AttentionMixer
from npu_forward.runtime.models.decoder.cache_format import head_shape
from npu_forward.runtime.models.decoder.calibration.passages import PASSAGE, passages_of
from npu_forward.runtime.models.decoder.families import describe, layouts, recipes
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.models.decoder.layers import Layers
from npu_forward.runtime.models.decoder.mixer import Chunk
from npu_forward.runtime.models.decoder.parts import Parts
from npu_forward.runtime.models.wiring import Wiring
from npu_forward.weight_formats import FORMATS, INT8, WeightFormat, WeightType

Statistics = dict[str, list[InputStatistics]]  # by projection
# Most heads rest on a sequence's first token, so an error in its key or value reaches every later one, unaveraged.
_FIRST_TOKEN_WEIGHT = 32


class _Reader:
    """Takes the passages through one layer after another, on the forward pass's own steps."""

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig, team: Team, passages: list[list[int]]) -> None:
        self._checkpoint, self._decoder, self._team, self._passages = checkpoint, decoder, team, passages
        table = recipes.embedding(decoder).source
        used = {token for passage in passages for token in passage}
        embedded = {token: checkpoint.floats(table, slice(token, token + 1))[0] for token in used}
        self._states = [padded(np.stack([embedded[token] for token in passage]), PANEL) for passage in passages]

    def observe(self, index: int) -> Statistics:
        """What a layer's projections get as input, and what the head would get if the layer were the last."""
        decoder, layer = self._decoder, recipes.layer(self._decoder, index)
        seen = {part.name: part.new_statistics() for part in layer if isinstance(part, ProjectionRecipe)}
        seen["head"] = recipes.head(decoder).new_statistics()
        if not self._passages:
            return seen
        draft = Tensors("the calibration")  # int8 without smoothing, which is close enough to take statistics from
        for part in (*layer, recipes.final_norm(decoder)):
            draft.add_tensors(part.tensors(self._checkpoint, self._team))

        store = KvStore(PagePool(head_shape(decoder), blocks_for(PASSAGE)), [decoder.windows[index]])
        attention = AttentionMixer(store, [index], PASSAGE, decoder.max_position_embeddings)
        wiring = Wiring(PASSAGE, shows_floats=True)
        parts = Parts(draft, decoder, wiring)
        layers = Layers(parts, {index: attention}, shows_floats=True)
        norm, qkv = layers.entry(index)
        head = _shown_input(wiring, parts.hidden.shape[1])
        steps = layers.layer(index, qkv, parts.rows, parts.norm("final_norm"), head)
        program = Program(layers.opening(decoder.embedding_scale if index == 0 else 1.0, norm, qkv.input) + steps)
        parts.positions[:] = range(PASSAGE)

        for passage, states in zip(self._passages, self._states, strict=True):
            rows, cache = len(passage), store.new_cache()
            cache.reserve(rows)
            attention.begin_pass([Chunk(passage, cache, rows)])
            parts.rows.set(rows)
            parts.hidden[:rows] = states
            self._team.run(program)
            states[:] = parts.hidden[:rows]
            cache.release()
            if not np.isfinite(head.floats).all():
                raise ModelError(f"activations overflow in layer {index}; the checkpoint is damaged")
            for name, floats in (wiring.shown | {"head": head.floats}).items():
                seen[name][0].add(floats[:rows])
            seen[qkv.launch.weights.name][0].add(qkv.input.floats[:1].repeat(_FIRST_TOKEN_WEIGHT, axis=0))
            for name in layers.expert_wiring.shown.keys() - wiring.shown.keys():
                experts = layers.choices.expert_at[: rows * layers.choices.active]
                _add_by_expert(seen[name], layers.expert_wiring.shown[name], experts)
        return seen


def _shown_input(wiring: Wiring, width: int) -> Input:
    """Somewhere for a layer to leave its result, of which only the floats are read."""
    rotation = rotation_of(np.ones(width), hartley_matrix(rotation_parts(width)))
    codes, floats = (wiring.buffer("result", width, dtype) for dtype in (np.int8, np.float32))
    return Input(rotation, codes, wiring.buffer("result", 1, np.float32), floats, True)


def _add_by_expert(statistics: list[InputStatistics], floats: NDArray[np.float32], experts: NDArray[np.int64]) -> None:
    for expert, first, rows in zip(*np.unique(experts, return_index=True, return_counts=True), strict=True):
        statistics[expert].add(floats[first : first + rows])


def convert(
    checkpoint: Checkpoint, writer: PackWriter, team: Team, weights: WeightType, text: CalibrationText
) -> Calibration | None:
    decoder = describe(checkpoint.config)
    weight_format = FORMATS[weights]
    passages = passages_of(text, checkpoint, decoder, weight_format.calibration_passages)
    if not passages:
        logger().warning(
            "the model has no tokenizer.json, so its pack is not calibrated and takes only token ids;"
            " transformers' save_pretrained writes one"
        )
    _write_tensors(checkpoint, decoder, writer, team, passages, weight_format)
    return Calibration(text=text.name, tokens=sum(map(len, passages))) if passages else None


def _write_tensors(
    checkpoint: Checkpoint,
    decoder: DecoderConfig,
    writer: PackWriter,
    team: Team,
    passages: list[list[int]],
    weight_format: WeightFormat,
) -> None:
    tables = [name for name in checkpoint.names if name.endswith(("lm_head.weight", "embed_tokens.weight"))]
    if len(tables) == 2:
        decoder = decoder.model_copy(update={"tie_word_embeddings": False})  # whatever the config says
    checkpoint = layouts.plain(checkpoint, decoder)
    check_tensors(checkpoint, recipes.everything(decoder), recipes.IGNORED)
    if weight_format == INT8:
        recipes.embedding(decoder).write(checkpoint, writer, team)
    else:
        recipes.embedding(decoder).write_int8(checkpoint, writer)
    recipes.final_norm(decoder).write(checkpoint, writer, team)
    reader = _Reader(checkpoint, decoder, team, passages)
    for index in track(range(decoder.num_hidden_layers), "importing"):
        seen = reader.observe(index)
        for part in recipes.layer(decoder, index):
            if isinstance(part, ProjectionRecipe):
                writer.add_tensors(part.tensors(checkpoint, team, seen[part.name], weight_format))
            else:
                part.write(checkpoint, writer, team)
    writer.add_tensors(recipes.head(decoder).tensors(checkpoint, team, seen["head"], FORMATS[weight_format.head]))
