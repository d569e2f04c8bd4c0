"""The one device of a process, and each model's lease on it."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, cast

from npu_forward.errors import ForwardError
from npu_forward.kernels.backends.cpu import CpuBackend, EmulateBackend
from npu_forward.kernels.launch.gemm import Launch
from npu_forward.kernels.launch.weights import Weights
from npu_forward.kernels.program.steps import Program, Step
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.vector.dots import FORM
from npu_forward.machine import available_bytes, usable_cores
from npu_forward.packs.format.names import KERNELS
from npu_forward.packs.format.pack import Pack
from npu_forward.paths import user_path
from npu_forward.runtime.cache.budget import MemoryBudget
from npu_forward.runtime.device.launch_log import say_once
from npu_forward.runtime.device.launcher import Launcher
from npu_forward.runtime.device.npu import fitting_kernels, open_npu, projection_shapes, usable_npu
from npu_forward.runtime.device.turns import Turns
from npu_forward.runtime.options import DeviceOptions
from npu_forward.settings import Settings, read_settings

if TYPE_CHECKING:
    from npu_forward.kernels.backends.xdna.backend import XdnaBackend
    from npu_forward.runtime.device.saved_costs import SavedCosts


class Device:
    """One team of threads, one memory budget, and one launcher for all the models that have the same settings.

    Everything here, and every pool and batcher on it, belongs to the thread whose turn it is.
    """

    def __init__(self) -> None:
        self.turns = Turns()
        self.team = Team(1)
        self.memory = MemoryBudget(available_bytes() // 2)
        self.leases: weakref.WeakSet[Lease] = weakref.WeakSet()  # the open ones
        self.ended: deque[tuple[Launcher, set[Weights]]] = deque()  # leases that have yet to be cleared away
        self._launchers: dict[Hashable, Launcher] = {}

    def lease(self, pack: Pack, options: DeviceOptions) -> "Lease":
        settings, threads = read_settings(), options.threads or usable_cores()
        with self.turns.take():
            self.clear_ended_leases()
            self.team.threads = threads
            if options.backend in ("cpu", "emulate"):
                return Lease(self, self._cpu_launcher(pack, options, settings), threads)
            try:
                launcher, found = self._npu_launcher(pack, options, settings)
            except ForwardError as error:
                if options.backend == "xdna":
                    raise
                launcher, found = self._cpu_launcher(pack, options, settings), f"running on the CPU: {error}"
            return Lease(self, launcher, threads, found)

    def clear_ended_leases(self) -> None:
        """Free their weights, and the launchers that nobody uses any more."""
        while self.ended:
            launcher, all_weights = self.ended.popleft()
            for weights in all_weights:
                launcher.forget(weights)
            if not any(lease.launcher is launcher for lease in self.leases):
                self._launchers = {key: each for key, each in self._launchers.items() if each is not launcher}
                launcher.close()

    def _cpu_launcher(self, pack: Pack, options: DeviceOptions, settings: Settings) -> Launcher:
        is_emulated = options.backend == "emulate"
        share = settings.share if is_emulated else None  # the CPU has nothing to share with
        key = is_emulated, pack.manifest.families, self.team.threads, settings.forced_split, share
        if key not in self._launchers:
            backend = (EmulateBackend if is_emulated else CpuBackend)(self.team, pack.manifest.families)
            self._launchers[key] = Launcher(self.team, backend, settings.forced_split, share=share)
        return self._launchers[key]

    def _npu_launcher(self, pack: Pack, options: DeviceOptions, settings: Settings) -> tuple[Launcher, str]:
        """With the line that says what was found."""
        name, auto = usable_npu().name, options.backend == "auto"
        folder = user_path(options.kernels or pack.folder / KERNELS).resolve()
        shapes = set(projection_shapes(pack).values())
        kernels = fitting_kernels(folder, shapes, auto=auto)
        key = auto, kernels.toolchain, kernels.limits, self.team.threads, settings.forced_split, settings.share
        launcher = self._launchers.get(key)
        if launcher and not launcher.failure:
            cast("XdnaBackend", launcher.backend).add_kernels(folder, kernels, shapes)
        else:
            backend = open_npu(self.team, folder, kernels, shapes, settings.home, auto=auto)
            saved = self._saved_costs(backend, settings) if auto else None
            launcher = self._launchers[key] = Launcher(
                self.team, backend, settings.forced_split, share=settings.share, beside_cpu=auto, saved=saved
            )
        if settings.share:
            return launcher, f"{name} takes about {settings.share:.0%} of each launch (NPU_SHARE), and the CPU the rest"
        if not auto:
            return launcher, f"every projection runs on {name}"
        if settings.share == 0:
            return launcher, f"found {name}; each launch runs there or on the CPU, whichever is faster"
        return launcher, f"found {name}; each launch runs there, on the CPU or on both, whichever is fastest"

    def _saved_costs(self, backend: "XdnaBackend", settings: Settings) -> "SavedCosts":
        from npu_forward.runtime.device.saved_costs import SavedCosts, processor_name

        setting = f"{processor_name()} ({FORM}), {self.team.threads} threads, {backend.identity}"
        if settings.share:
            setting += f", a share of {settings.share}"
        return SavedCosts(settings.home / "npu" / "costs", setting)


class Lease:
    """One model's use of the device. It ends when it is closed or collected."""

    def __init__(self, device: Device, launcher: Launcher, threads: int, found: str = "") -> None:
        """`found` is logged with the first pass, so that a refused prompt still gets only its one line."""
        self.device, self.launcher, self.threads, self._found = device, launcher, threads, found
        self._programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self._weights: set[Weights] = set()
        self._end = weakref.finalize(self, device.ended.append, (launcher, self._weights))
        device.leases.add(self)

    @property
    def status(self) -> str:
        return self.launcher.failure or self._found or f"launches run on the {self.launcher.backend.name} backend"

    def run(self, program: Program) -> None:
        with self.device.turns.take():
            if program not in self._programs:
                self._programs.add(program)
                self._weights.update(step.weights for step in program.steps if isinstance(step, Launch))
                say_once(self._found)
            self.device.team.threads = self.threads
            self.launcher.run(program)

    def run_steps(self, *steps: Step) -> None:
        """Host steps that are used once."""
        with self.device.turns.take():
            self.device.team.threads = self.threads
            self.device.team.run_steps(*steps)

    def describe(self) -> dict[str, Any]:
        """The launcher's costs and counts, which cover every model that shares it, as JSON values."""
        return self.launcher.describe() | {"status": self.status}

    def close(self) -> None:
        if self.device.turns.is_stranded:
            return
        with self.device.turns.take():
            self.device.leases.discard(self)
            self._end()
            self.device.clear_ended_leases()


class _Shared:
    """Holds the process's device for as long as any model does."""

    def __init__(self) -> None:
        self._device: weakref.ref[Device] | None = None
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def __call__(self, pack: Pack, options: DeviceOptions) -> Lease:
        with self._lock:
            device = self._device() if self._device else None
            if device is None or not device.leases or device.turns.is_stranded:
                device = Device()
                self._device = weakref.ref(device)
            return device.lease(pack, options)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


lease_device = _Shared()
