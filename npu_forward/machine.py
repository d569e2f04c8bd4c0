"""What this process may use of the machine."""

from pathlib import Path

import psutil


def physical_cores() -> int:
    """Cores in the affinity mask, counting the hardware threads of one core once."""
    cores = set()
    for cpu in psutil.Process().cpu_affinity() or [0]:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(cpu))
    return len(cores)


def available_bytes() -> int:
    """Memory that can be taken without swapping, within a container's limit if there is one."""
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    available = int(psutil.virtual_memory().available)
    return available if limit == "max" else min(available, int(limit))
