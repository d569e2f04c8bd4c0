"""Opens the backend that the options ask for."""

import platform
import re
from pathlib import Path
from typing import TYPE_CHECKING

from npu_forward.errors import ForwardError, LaunchError, ModelError
from npu_forward.kernels.backends.cpu import CpuBackend, EmulateBackend
from npu_forward.kernels.backends.xdna.system import Npu, find_npu
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.vector.dots import FORM
from npu_forward.log import logger
from npu_forward.machine import usable_cores
from npu_forward.packs.format.names import KERNELS
from npu_forward.packs.format.pack import Pack
from npu_forward.paths import user_path
from npu_forward.runtime.device.launcher import Launcher
from npu_forward.runtime.options import DeviceOptions
from npu_forward.settings import Settings

if TYPE_CHECKING:
    from npu_forward.kernels.backends.xdna.backend import XdnaBackend


def projection_shapes(pack: Pack) -> dict[str, tuple[int, int]]:
    """The padded inputs and outputs of every projection, by name."""
    names = [name.removesuffix(".panels") for name in pack.tensors if name.endswith(".panels")]
    return {name: (len(pack.tensors[f"{name}.signs"]), pack.tensors[f"{name}.column_sums"].shape[-1]) for name in names}


def open_launcher(pack: Pack, options: DeviceOptions, settings: Settings) -> Launcher:
    team, found = Team(options.threads or usable_cores()), ""
    if options.backend in ("auto", "xdna"):
        try:
            return _open_npu_launcher(team, pack, options, settings)
        except ForwardError as error:
            if options.backend == "xdna":
                team.close()
                raise
            found = f"running on the CPU: {error}"
    backend = EmulateBackend if options.backend == "emulate" else CpuBackend
    return Launcher(team, backend(team, pack.manifest.families), settings.forced_split, found=found)


def usable_npu() -> Npu:
    npu = find_npu()
    if npu is None:
        raise LaunchError("this machine has no Ryzen AI NPU")
    if npu.generation is None:
        raise LaunchError(f"{npu.name} is neither XDNA1 nor XDNA2, and there are no kernels for it")
    if npu.node is None:
        raise LaunchError("the NPU's driver has not started; `npu-kit doctor` says what to do")
    return npu


def open_npu(
    team: Team, folder: Path, shapes: set[tuple[int, int]], home: Path, *, auto: bool, remembers: bool = True
) -> "XdnaBackend":
    """Under `auto` it is enough that some of the shapes have kernels."""
    npu = usable_npu()
    from npu_forward.kernels.backends.xdna.backend import XdnaBackend
    from npu_forward.kernels.backends.xdna.manifest import read_kernels
    from npu_forward.kernels.backends.xdna.verification import Verifier
    from npu_forward.kernels.backends.xdna.xrt import Card

    card, kernels = Card(npu), read_kernels(folder)
    cure = f"run `npu-kit kernels -m MODEL -o {folder}`"
    if kernels.device != npu.generation:
        raise ModelError(f"the kernels in {folder} are for {kernels.device}, and this NPU is {npu.generation}; {cure}")
    if missing := sorted(shape for shape in shapes if not kernels.serves(*shape)):
        problem = f"{folder} has no NPU kernels for {', '.join(f'{inputs}x{outputs}' for inputs, outputs in missing)}"
        if not auto or len(missing) == len(shapes):
            raise ModelError(f"{problem}; {cure}")
        logger().warning(f"{problem}, so those projections stay on the CPU; {cure}")
    verifier = Verifier(team, home / "npu" / "verified", card.identity, remembers)
    return XdnaBackend(team, card, folder.resolve(), kernels, shapes, verifier, retries=auto)


def _open_npu_launcher(team: Team, pack: Pack, options: DeviceOptions, settings: Settings) -> Launcher:
    name, auto = usable_npu().name, options.backend == "auto"
    folder = user_path(options.kernels or pack.folder / KERNELS)
    backend = open_npu(team, folder, set(projection_shapes(pack).values()), settings.home, auto=auto)
    if not auto:
        return Launcher(team, backend, settings.forced_split, found=f"every projection runs on {name}")
    from npu_forward.runtime.device.saved_costs import SavedCosts

    setting = f"{_processor()} ({FORM}), {team.threads} threads, {pack.manifest.weights}, {backend.identity}"
    saved = SavedCosts(settings.home / "npu" / "costs", setting)
    found = f"found {name}; each launch runs there or on the CPU, whichever is faster"
    return Launcher(team, backend, settings.forced_split, beside_cpu=True, saved=saved, found=found)


def _processor() -> str:
    with Path("/proc/cpuinfo").open() as cpuinfo:
        match = re.search(r"^model name\s*: (.*)", cpuinfo.read(4096), re.MULTILINE)
    return match[1] if match else platform.machine()
