"""What this process may use of the machine, within the limits of its container or service."""

import math
from pathlib import Path

import psutil


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _control_groups(root: Path, controller: str) -> list[Path]:
    """The folder of this process's cgroup and those above it, since a limit on any of them binds."""
    mount = root / "sys/fs/cgroup"
    folders = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        is_version_2 = not controllers
        if is_version_2 or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            top = mount if is_version_2 else mount / controller
            folders += [top / each for each in (own, *own.parents)]
    return folders


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores in the affinity mask, or fewer if a CPU quota could not keep them all busy."""
    cores = set()
    for cpu in psutil.Process().cpu_affinity() or [0]:
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings or str(cpu))
    usable = len(cores)
    for group in _control_groups(root, "cpu"):
        version_1 = [_read(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            usable = min(usable, math.floor(int(quota) / int(period)))  # waiting threads spin, and use the quota up
    return max(usable, 1)


def available_bytes(root: Path = Path("/")) -> int:
    """Memory that can be taken without swapping, and without passing a limit."""
    available = int(psutil.virtual_memory().available)
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            counters = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            cached_files = sum(int(counters.get(name, 0)) for name in ("active_file", "inactive_file"))
            available = min(available, int(limit) - used + cached_files)  # the kernel drops those to make room
    return max(available, 0)
