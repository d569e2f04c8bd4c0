"""Opens the backend that the options ask for."""

from npu_forward.kernels.cpu import CpuBackend, EmulateBackend
from npu_forward.kernels.team import Team
from npu_forward.machine import physical_cores
from npu_forward.packs.pack import Pack
from npu_forward.runtime.launcher import Launcher
from npu_forward.runtime.options import DeviceOptions
from npu_forward.settings import Settings


def open_launcher(pack: Pack, options: DeviceOptions, settings: Settings) -> Launcher:
    team = Team(options.threads or physical_cores())
    backend = EmulateBackend if options.backend == "emulate" else CpuBackend
    return Launcher(team, backend(team, pack.manifest.families), settings.forced_split)
