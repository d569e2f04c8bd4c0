"""What the operating system says about the NPU. Nothing here opens it."""

import os
import platform
import re
import resource
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

NpuGeneration = Literal["npu1", "npu2"]
DRIVER = "amdxdna"
HEAP_BYTES = 64 << 20  # XRT locks this much as soon as it opens the device
MEMLOCK_CURE = "add `* - memlock unlimited` to /etc/security/limits.conf and log in again"
_CAP_IPC_LOCK = 14
_AMD = "0x1022"
_GENERATIONS: dict[str, NpuGeneration] = {"0x1502": "npu1", "0x17f0": "npu2"}  # by PCI device id
_LATER_FAMILY = ("0x17f1", "0x17f2", "0x17f3", "0x1b0a", "0x1b0b", "0x1b0c")


@dataclass(frozen=True)
class Npu:
    address: str  # on the PCI bus
    generation: NpuGeneration | None  # None for a family that the kernels do not run on
    name: str
    driver: str | None  # its version, if it is bound
    firmware: str | None
    node: Path | None


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None


def find_npu(sysfs: Path = Path("/sys")) -> Npu | None:
    for function in sorted(sysfs.glob("bus/pci/devices/*")):
        device = _read(function / "device")
        if device not in (*_GENERATIONS, *_LATER_FAMILY) or _read(function / "vendor") != _AMD:
            continue
        module = sysfs / "module" / DRIVER
        build = _read(module / "version") or _read(module / "srcversion")
        driver = f"{DRIVER}{f' {build}' if build else ''} on Linux {platform.release()}"
        nodes = sorted(function.glob("accel/accel*"))
        return Npu(
            function.name,
            _GENERATIONS.get(str(device)),
            _read(function / "vbnv") or f"AMD NPU {device}",
            driver if (function / "driver").resolve().name == DRIVER else None,
            _read(function / "fw_version"),
            Path("/dev/accel", nodes[0].name) if nodes else None,
        )
    return None


def memlock_limit() -> int | None:
    """In bytes, or None if there is none. It does not bind a root that has CAP_IPC_LOCK."""
    held = re.search(r"^CapEff:\s*(\w+)", _read(Path("/proc/self/status")) or "", re.MULTILINE)
    if os.geteuid() == 0 and held and int(held[1], 16) >> _CAP_IPC_LOCK & 1:
        return None
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def locked_bytes() -> int:
    match = re.search(r"^VmLck:\s*(\d+) kB", _read(Path("/proc/self/status")) or "", re.MULTILINE)
    return int(match[1]) << 10 if match else 0
