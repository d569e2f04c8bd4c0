"""When each token of a window's text was spoken, by the decoder's attention to the audio."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.program.steps import Step
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.steps.alignment import Scores, smooth_row, softmax_line, standardise_head, warp_time
from npu_forward.runtime.device.device import Lease
from npu_forward.runtime.models.whisper.config import FRAME_RATE, FRAMES_PER_POSITION
from npu_forward.runtime.models.whisper.decoder import WhisperDecoder
from npu_forward.runtime.models.whisper.vocabulary import Vocabulary
from npu_forward.runtime.sampling import log_total


class Alignment(NamedTuple):
    tokens: Sequence[int]
    times: list[float]  # seconds into the window at which each token starts, and then at which the last one ends
    probabilities: list[float]


def affinities(team: Team | Lease, logits: NDArray[np.float32], columns: int) -> NDArray[np.float32]:
    """How much each row goes with each position: (rows, stride). It overwrites `logits` (rows, heads, stride)."""
    rows, heads, stride = logits.shape
    scores = Scores(logits, heads, stride, rows, columns)
    matrix = np.empty((rows, stride), np.float32)
    team.run_steps(
        Step(softmax_line, scores, times=rows * heads),
        Step(standardise_head, scores, times=heads),
        Step(smooth_row, scores, matrix, times=rows),
    )
    return matrix


def first_columns(team: Team | Lease, matrix: NDArray[np.float32], columns: int) -> list[int]:
    """Where the best path through the first `columns` columns enters each row."""
    rows, stride = matrix.shape
    firsts = np.empty(rows, np.int64)
    moves = np.empty((rows, columns), np.int8)  # by which the best path reaches each cell
    team.run_steps(Step(warp_time, matrix, stride, rows, columns, moves, firsts))
    return list(firsts.tolist())


def align(
    team: Team | Lease,
    decoder: WhisperDecoder,
    vocabulary: Vocabulary,
    opening: Sequence[int],
    text: Sequence[int],
    frames: int,
) -> Alignment:
    """One pass over all the text tokens of the encoded window, which has `frames` frames of content."""
    columns = frames // FRAMES_PER_POSITION
    if not text or not columns:
        return Alignment([], [], [])
    tokens = [*opening, vocabulary.no_timestamps, *text, vocabulary.end]
    # The wanted rows begin with that of `no_timestamps`, which predicts the first token of the text.
    logits = decoder.run(tokens, 0, wanted=len(text) + 2, tapped=True)
    logits = logits[: len(text), : vocabulary.end]  # probabilities are among the text tokens alone
    probabilities = [math.exp(float(row[token]) - log_total(row)) for row, token in zip(logits, text, strict=True)]
    matrix = affinities(team, decoder.alignment_logits[: len(tokens)], columns)
    # A row attends to the sound of the token that it predicts, which is the next one.
    firsts = first_columns(team, matrix[len(opening) : -1], columns)
    return Alignment(text, [column * FRAMES_PER_POSITION / FRAME_RATE for column in firsts], probabilities)
