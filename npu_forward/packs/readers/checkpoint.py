"""A model as it was published, read a few rows at a time. Nothing in it is ever run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.packs.readers.source_tensor import SourceTensor


@dataclass(frozen=True)
class Checkpoint:
    """Whatever the file format, everything has the names that Hugging Face gives it."""

    config: dict[str, Any]
    tensors: dict[str, SourceTensor]
    texts: dict[str, str]  # the tokenizer and the chat template, under their names in a pack; either may be absent
    special_tokens: dict[str, str]
    generation_config: dict[str, Any] = field(default_factory=dict)
    quantised_bits: float | None = None  # that the layers' weights take on average, if they have been quantised

    @property
    def names(self) -> set[str]:
        return set(self.tensors)

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self.tensors:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        tensor = self.tensors[name]
        if tensor.dtype not in ("BF16", "F16", "F32"):
            raise ModelError(
                f"{tensor.label} is stored as {tensor.dtype}; use a bfloat16, float16 or float32 checkpoint"
            )
        if tensor.shape != shape:
            raise ModelError(f"{tensor.label} has shape {tensor.shape}, where the model's config implies {shape}")

    def floats(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        tensor = self.tensors[name]
        first, end, _ = rows.indices(tensor.shape[0])
        values = np.ascontiguousarray(tensor.entries(first, end), np.float32)
        if not np.isfinite(values).all():
            raise ModelError(f"{tensor.label} holds NaN or infinite values; the checkpoint is damaged")
        return values
