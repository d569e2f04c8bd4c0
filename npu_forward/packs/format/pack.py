"""An open pack."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.kernels.launch.weights import GROUP, PANEL, Weights, stripe_count
from npu_forward.kernels.program.buffers import round_up
from npu_forward.kernels.steps.projection import Rotation
from npu_forward.packs.format.manifest import read_manifest
from npu_forward.packs.format.provenance import verify_manifest
from npu_forward.packs.format.tensor_file import map_tensors
from npu_forward.progress import track
from npu_forward.weight_formats import BYTE_LIMIT, INT8, WeightFormat

_LEVEL_COUNTS = (16, 32, 64)


@dataclass(frozen=True)
class Projection:
    weights: Weights
    rotation: Rotation  # for activations
    scales: NDArray[np.float32]  # (matrices, outputs)
    bias: NDArray[np.float32]


@dataclass(frozen=True)
class Embedding:
    table: NDArray[Any]  # (tokens, width): floats, or int8 with `scales`
    scales: NDArray[np.float32] | None  # (tokens,)

    def rows(self, tokens: Sequence[int]) -> NDArray[Any]:
        rows = self.table.take(tokens, axis=0)
        return rows if self.scales is None else rows * self.scales.take(tokens)[:, None]


def rotation_parts(width: int) -> int:
    """The odd factor of a width."""
    return width // (width & -width)


def rotation_of(channel_scales: NDArray[Any], mix: NDArray[Any], centre: NDArray[Any] | float = 0) -> Rotation:
    width, parts = channel_scales.shape[-1], len(mix)
    normalised_mix = mix / math.sqrt(width // parts)
    shifts = (-centre * channel_scales).astype(np.float32)
    return Rotation(channel_scales.astype(np.float32), normalised_mix.astype(np.float32), parts, width, shifts)


class Tensors:
    """A pack's tensors, or some that are on their way into one."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self.tensors: dict[str, NDArray[Any]] = {}

    def add_tensors(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        self.tensors |= tensors

    def tensor(self, name: str, shape: tuple[int, ...], dtype: Any = None) -> NDArray[Any]:
        """Kernels do not check bounds, so nothing reaches them without having its shape checked here."""
        if name not in self.tensors:
            raise ModelError(f"{self._origin} has no tensor {name}; import the model again")
        tensor = self.tensors[name]
        if tensor.shape != shape or (dtype is not None and tensor.dtype != dtype):
            raise ModelError(f"{name} in {self._origin} does not fit the model's config; import the model again")
        return tensor

    def vector(self, name: str, width: int) -> NDArray[np.float32]:
        """Floats, followed by zeros up to a whole panel."""
        return self.tensor(name, (round_up(width, PANEL),), np.float32)

    def embedding(self, name: str, tokens: int, width: int) -> Embedding:
        table = self.tensor(name, (tokens, width))
        scales = self.tensor(f"{name}.scales", (tokens,), np.float32) if table.dtype == np.int8 else None
        return Embedding(table, scales)

    def projection(
        self, name: str, inputs: int, outputs: int, matrices: int = 1, own_inputs: bool = False
    ) -> Projection:
        """With `own_inputs`, each matrix has a row of its own in the rotation's channel scales."""
        inputs, outputs = round_up(inputs, PANEL), round_up(outputs, PANEL)
        weight_format = self._weight_format(name)
        stripes = stripe_count(inputs, weight_format.bits)
        panels = self.tensor(f"{name}.panels", (matrices, outputs // PANEL, stripes, PANEL, GROUP), np.int8)
        column_sums = self.tensor(f"{name}.column_sums", (matrices, outputs), np.int32)
        smoothing = self.tensor(f"{name}.smoothing", (matrices, inputs) if own_inputs else (inputs,), np.float32)
        centre = self.tensor(f"{name}.centre", smoothing.shape, np.float32) if f"{name}.centre" in self.tensors else 0
        mix = self.tensor(f"{name}.mix", (rotation_parts(inputs),) * 2, np.float32)
        return Projection(
            Weights(name, panels, column_sums, weight_format),
            rotation_of(self.vector(f"{name}.signs", inputs) / smoothing, mix, centre),
            scales=self.tensor(f"{name}.scales", (matrices, outputs), np.float32),
            bias=self.tensor(f"{name}.bias", (matrices, outputs), np.float32),
        )

    def _weight_format(self, name: str) -> WeightFormat:
        """A projection carries its own levels and limit, so a pack's answers outlive any change to the weight types."""
        if f"{name}.levels" not in self.tensors:
            return INT8
        count = self.tensors[f"{name}.levels"].size
        levels = tuple(self.tensor(f"{name}.levels", (count,), np.int8).tolist())
        limit = BYTE_LIMIT  # format 1 stores none
        if f"{name}.activation_limit" in self.tensors:
            limit = int(self.tensor(f"{name}.activation_limit", (1,), np.int8)[0])
        if count not in _LEVEL_COUNTS or min(levels) < -BYTE_LIMIT or limit < 1:
            raise ModelError(f"{name} in {self._origin} has a damaged weight format; import the model again")
        return WeightFormat(levels, limit)


class Pack(Tensors):
    """Opening maps the weights and checks every file's size. `verify` reads them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self.folder = folder
        self.manifest = read_manifest(folder)
        self._texts: dict[str, bytes] = {}  # read now, so that they fit the weights even if the pack is replaced
        for name, entry in self.manifest.files.items():
            path = folder / name
            if not path.is_file():
                raise ModelError(f"{path} is missing; import the model again")
            if (size := path.stat().st_size) != entry.size:
                fault = "truncated" if size < entry.size else "damaged"
                raise ModelError(f"{path} is {fault} ({size} bytes, not {entry.size}); import the model again")
            if path.suffix == ".safetensors":
                self.add_tensors(map_tensors(path))
            else:
                self._texts[name] = path.read_bytes()

    def verify(self) -> None:
        verify_manifest(self.folder)
        for name, entry in track(list(self.manifest.files.items()), "verifying"):
            with (self.folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != entry.sha256:
                    raise ModelError(f"{self.folder / name} fails its checksum; import the model again")

    def text(self, name: str) -> str | None:
        try:
            return self._texts[name].decode() if name in self._texts else None
        except UnicodeDecodeError:
            raise ModelError(f"{self.folder / name} is damaged; import the model again") from None
