"""A Whisper model's geometry, under Hugging Face's names."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, model_validator

from npu_forward.errors import ModelError, first_problem
from npu_forward.kernels.attention.pages import MAX_HEAD_SIZE
from npu_forward.kernels.launch.weights import PANEL

FRAME_RATE = 100  # of the spectrogram, per second
WINDOW_FRAMES = 3000  # the 30 s that the encoder takes at once
FRAMES_PER_POSITION = 2  # also the step between two timestamp tokens
WINDOW_POSITIONS = WINDOW_FRAMES // FRAMES_PER_POSITION
TAPS = 3  # the frames that each of the encoder's two convolutions reads at once

_Width = Annotated[int, Field(gt=0, multiple_of=PANEL)]


class WhisperConfig(BaseModel, frozen=True):
    d_model: _Width
    encoder_layers: PositiveInt
    decoder_layers: PositiveInt
    encoder_attention_heads: PositiveInt
    decoder_attention_heads: PositiveInt
    encoder_ffn_dim: _Width
    decoder_ffn_dim: _Width
    num_mel_bins: PositiveInt = 80
    vocab_size: PositiveInt
    max_target_positions: int = Field(default=448, ge=16)
    # These change the maths, so any other value is refused.
    max_source_positions: Literal[1500] = 1500
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: Literal[False] = False
    tie_word_embeddings: Literal[True] = True
    quantization_config: None = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.encoder_attention_heads != self.decoder_attention_heads or self.d_model % self.heads:
            raise ValueError("encoder_attention_heads must equal decoder_attention_heads, and divide d_model")
        if self.head_size > MAX_HEAD_SIZE:
            raise ValueError(f"d_model may be at most {MAX_HEAD_SIZE} times encoder_attention_heads")
        return self

    @property
    def heads(self) -> int:
        return self.decoder_attention_heads

    @property
    def head_size(self) -> int:
        return self.d_model // self.heads


def describe(config: dict[str, Any]) -> WhisperConfig:
    try:
        return WhisperConfig.model_validate(config)
    except ValidationError as error:
        raise ModelError(f"config.json cannot be used: {first_problem(error)}") from None
