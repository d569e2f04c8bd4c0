"""A folder of NPU kernels: an array image per family, an instruction stream per shape, and `kernels.json`."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, ValidationError, model_validator

from npu_forward.errors import ModelError, first_problem
from npu_forward.kernels.backends.xdna.system import NpuGeneration
from npu_forward.kernels.launch.weights import PANEL
from npu_forward.kernels.program.buffers import ceil_div, round_up

MANIFEST = "kernels.json"
SUM_BYTES = 4
_SHARES = 8  # a launch can be divided with the CPU in about this many steps
_PanelMultiple = Annotated[PositiveInt, Field(multiple_of=PANEL)]


class Tile(NamedTuple):
    """The part of a matrix that one launch multiplies. Each size has an instruction stream of its own."""

    inputs: int
    outputs: int

    @classmethod
    def named(cls, name: str) -> Self:
        return cls(*map(int, name.split("x")))

    def __str__(self) -> str:
        return f"{self.inputs}x{self.outputs}"

    @property
    def size(self) -> int:
        """Bytes of weights."""
        return self.inputs * self.outputs

    def corners(self, inputs: int, outputs: int) -> list[tuple[int, int]]:
        """The first input and output of each tile of a matrix."""
        return [(left, top) for left in range(0, inputs, self.inputs) for top in range(0, outputs, self.outputs)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Limits(_Strict):
    """What every family in the folder accepts, so that one copy of the weights serves them all."""

    input_step: _PanelMultiple
    output_step: _PanelMultiple
    max_inputs: _PanelMultiple = 8192  # a DMA stride, 512 outputs of this many bytes, may be 4 MiB
    max_outputs: _PanelMultiple = 16384  # a DMA transfer may repeat 64 times, for 256 outputs each

    @model_validator(mode="after")
    def _steps_divide_the_limits(self) -> Self:
        if self.max_inputs % self.input_step or self.max_outputs % self.output_step:
            raise ValueError("each maximum must be a multiple of its step")
        return self

    def tile(self, inputs: int, outputs: int) -> Tile:
        return Tile(
            _equal_part(inputs, self.input_step, self.max_inputs),
            _equal_part(outputs, self.output_step, self.max_outputs),
        )

    def cut_tiles(self, inputs: int, outputs: int) -> dict[int, Tile]:
        """Where the NPU's part of a shared launch may end, and the tile that reaches each of those cuts."""
        whole, step = self.tile(inputs, outputs), self.output_step
        cuts = {round(outputs * share / _SHARES / step) * step for share in range(1, _SHARES)}
        return {
            cut: whole._replace(outputs=cut % whole.outputs or whole.outputs)
            for cut in sorted(cuts)
            if 0 < cut < outputs
        }


def _equal_part(size: int, step: int, most: int) -> int:
    """The size of the fewest equal parts that cover `size`, each a multiple of `step` and at most `most`."""
    parts = ceil_div(size, most)
    return round_up(ceil_div(size, parts), step)


class File(_Strict):
    name: Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]  # never a path out of the folder
    sha256: str


class BuiltFamily(_Strict):
    rows: PositiveInt
    physical_rows: PositiveInt
    xclbin: File
    streams: dict[Annotated[str, StringConstraints(pattern=r"^[1-9][0-9]*x[1-9][0-9]*$")], File]  # by tile

    @property
    def summary(self) -> str:
        padding = f" (padded to {self.physical_rows})" if self.physical_rows > self.rows else ""
        return f"{self.rows} rows{padding}"

    @model_validator(mode="after")
    def _holds_its_rows(self) -> Self:
        if self.physical_rows < self.rows:
            raise ValueError("physical_rows is less than rows")
        return self


class KernelManifest(_Strict):
    format: Literal["npu-forward-kernels"] = "npu-forward-kernels"
    format_version: Literal[1] = 1
    device: NpuGeneration
    toolchain: str  # a digest of the designs and compilers
    limits: Limits
    families: list[BuiltFamily] = Field(min_length=1)

    @model_validator(mode="after")
    def _families_widen(self) -> Self:
        widths = [family.physical_rows for family in self.families]
        if widths != sorted(set(widths)):
            raise ValueError("each family must have more physical_rows than the one before")
        return self

    @property
    def files(self) -> list[File]:
        return [file for family in self.families for file in (family.xclbin, *family.streams.values())]

    @property
    def summary(self) -> str:
        families = ", ".join(family.summary for family in self.families)
        return f"{self.device} kernels for {len(self.tiles)} shapes, of {families}"

    @property
    def tiles(self) -> set[Tile]:
        """Those that every family has a stream for."""
        names = set.intersection(*(set(family.streams) for family in self.families))
        return set(map(Tile.named, names))

    def serves(self, inputs: int, outputs: int) -> bool:
        return self.limits.tile(inputs, outputs) in self.tiles


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_kernels(folder: Path) -> KernelManifest:
    """Checks every file too, since they are small and the device would run whatever is in them."""
    cure = f"build them with `npu-kit kernels -m MODEL -o {folder}`"
    if not (folder / MANIFEST).is_file():
        raise ModelError(f"there are no NPU kernels in {folder}; {cure}")
    try:
        manifest = KernelManifest.model_validate_json((folder / MANIFEST).read_bytes())
        for file in manifest.files:
            if digest((folder / file.name).read_bytes()) != file.sha256:
                raise ModelError(f"the NPU kernel {folder / file.name} fails its checksum; {cure}")
    except ValidationError as error:
        raise ModelError(f"{folder / MANIFEST} does not list NPU kernels ({first_problem(error)}); {cure}") from None
    except OSError as error:
        raise ModelError(f"cannot read the NPU kernels ({error}); {cure}") from None
    return manifest
