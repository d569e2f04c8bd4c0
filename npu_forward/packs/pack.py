"""An open pack."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.buffers import round_up
from npu_forward.kernels.projection import Rotation
from npu_forward.kernels.weights import GROUP, PANEL, Weights
from npu_forward.packs.manifest import read_manifest
from npu_forward.packs.tensor_file import map_tensors
from npu_forward.progress import track

TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"


@dataclass(frozen=True)
class Projection:
    weights: Weights
    rotation: Rotation  # for activations
    scales: NDArray[np.float32]  # (matrices, outputs)
    bias: NDArray[np.float32]


def rotation_parts(width: int) -> int:
    """The odd factor of a width."""
    return width // (width & -width)


def rotation_of(channel_scales: NDArray[Any], mix: NDArray[Any]) -> Rotation:
    width, parts = len(channel_scales), len(mix)
    normalised_mix = mix / math.sqrt(width // parts)
    return Rotation(channel_scales.astype(np.float32), normalised_mix.astype(np.float32), parts, width)


class Pack:
    """Opening maps the weights and checks every file's size. `verify` reads them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.tensors: dict[str, NDArray[Any]] = {}
        for name, entry in self.manifest.files.items():
            path = folder / name
            if not path.is_file():
                raise ModelError(f"{path} is missing; import the model again")
            if (size := path.stat().st_size) != entry.size:
                fault = "truncated" if size < entry.size else "damaged"
                raise ModelError(f"{path} is {fault} ({size} bytes, not {entry.size}); import the model again")
            if path.suffix == ".safetensors":
                self.tensors |= map_tensors(path)

    def verify(self) -> None:
        for name, entry in track(list(self.manifest.files.items()), "verifying"):
            with (self.folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != entry.sha256:
                    raise ModelError(f"{self.folder / name} fails its checksum; import the model again")

    def text(self, name: str) -> str | None:
        return (self.folder / name).read_text("utf-8") if name in self.manifest.files else None

    def tensor(self, name: str, shape: tuple[int, ...], dtype: Any = None) -> NDArray[Any]:
        """Kernels do not check bounds, so nothing reaches them without having its shape checked here."""
        if name not in self.tensors:
            raise ModelError(f"{self.folder} has no tensor {name}; import the model again")
        tensor = self.tensors[name]
        if tensor.shape != shape or (dtype is not None and tensor.dtype != dtype):
            raise ModelError(f"{name} in {self.folder} does not fit the model's config; import the model again")
        return tensor

    def vector(self, name: str, width: int) -> NDArray[np.float32]:
        """Floats, followed by zeros up to a whole panel."""
        return self.tensor(name, (round_up(width, PANEL),), np.float32)

    def projection(self, name: str, inputs: int, outputs: int, matrices: int = 1) -> Projection:
        inputs, outputs = round_up(inputs, PANEL), round_up(outputs, PANEL)
        panels = self.tensor(f"{name}.panels", (matrices, outputs // PANEL, inputs // GROUP, PANEL, GROUP), np.int8)
        column_sums = self.tensor(f"{name}.column_sums", (matrices, outputs), np.int32)
        signs, smoothing = self.vector(f"{name}.signs", inputs), self.vector(f"{name}.smoothing", inputs)
        mix = self.tensor(f"{name}.mix", (rotation_parts(inputs),) * 2, np.float32)
        return Projection(
            Weights(name, panels, column_sums),
            rotation_of(signs / smoothing, mix),
            scales=self.tensor(f"{name}.scales", (matrices, outputs), np.float32),
            bias=self.tensor(f"{name}.bias", (matrices, outputs), np.float32),
        )
