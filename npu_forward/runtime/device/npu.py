"""Finds the NPU, and opens it with kernels that fit a model."""

from pathlib import Path
from typing import TYPE_CHECKING

from npu_forward.errors import LaunchError, ModelError
from npu_forward.kernels.backends.xdna.system import Npu, find_npu
from npu_forward.kernels.program.team import Team
from npu_forward.log import logger
from npu_forward.packs.format.pack import Pack

if TYPE_CHECKING:
    from npu_forward.kernels.backends.xdna.backend import XdnaBackend
    from npu_forward.kernels.backends.xdna.manifest import KernelManifest


def projection_shapes(pack: Pack) -> dict[str, tuple[int, int]]:
    """The padded inputs and outputs of every projection, by name."""
    names = [name.removesuffix(".panels") for name in pack.tensors if name.endswith(".panels")]
    shapes = {}
    for name in names:
        inputs, outputs = len(pack.tensors[f"{name}.signs"]), pack.tensors[f"{name}.column_sums"].shape[-1]
        shapes[name] = inputs, outputs
    return shapes


def usable_npu() -> Npu:
    npu = find_npu()
    if npu is None:
        raise LaunchError("this machine has no Ryzen AI NPU")
    if npu.generation is None:
        raise LaunchError(f"{npu.name} is neither XDNA1 nor XDNA2, and there are no kernels for it")
    if npu.node is None:
        raise LaunchError("the NPU's driver has not started; `npu-kit doctor` says what to do")
    return npu


def fitting_kernels(folder: Path, shapes: set[tuple[int, int]], *, auto: bool) -> "KernelManifest":
    """The kernels in a folder, if they are for this NPU. Under `auto` it is enough that they serve some shapes."""
    npu = usable_npu()
    from npu_forward.kernels.backends.xdna.manifest import read_kernels
    from npu_forward.kernels.backends.xdna.xrt import import_pyxrt

    import_pyxrt()  # without it, there is no point in asking for kernels
    kernels, cure = read_kernels(folder), f"run `npu-kit kernels -m MODEL -o {folder}`"
    if kernels.device != npu.generation:
        raise ModelError(f"the kernels in {folder} are for {kernels.device}, and this NPU is {npu.generation}; {cure}")
    if missing := sorted(shape for shape in shapes if not kernels.serves(*shape)):
        sizes = ", ".join(f"{inputs}x{outputs}" for inputs, outputs in missing)
        problem = f"{folder} has no NPU kernels for {sizes}"
        if not auto or len(missing) == len(shapes):
            raise ModelError(f"{problem}; {cure}")
        logger().warning(f"{problem}, so those projections stay on the CPU; {cure}")
    return kernels


def open_npu(
    team: Team,
    folder: Path,
    kernels: "KernelManifest",
    shapes: set[tuple[int, int]],
    home: Path,
    *,
    auto: bool,
    remembers: bool = True,
) -> "XdnaBackend":
    from npu_forward.kernels.backends.xdna.backend import XdnaBackend
    from npu_forward.kernels.backends.xdna.verification import Verifier
    from npu_forward.kernels.backends.xdna.xrt import Card

    card = Card(usable_npu())
    verifier = Verifier(team, home / "npu" / "verified", card.identity, remembers)
    return XdnaBackend(team, card, folder, kernels, shapes, verifier, beside_cpu=auto)
