import psutil
import pytest

from npu_forward.machine import available_bytes, usable_cores

MEGABYTE = 1 << 20


def system(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pods/one", {"pods/cpu.max": "400000 100000", "pods/one/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 300_000, "cpu/cpu.cfs_period_us": 100_000}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, 16),
    ],
)
def test_threads_stay_within_a_cpu_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(16)))
    assert usable_cores(system(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "limit", "used"),
    [
        ("0::/a", "a/memory.max", "a/memory.current"),
        ("4:memory:/", "memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ],
)
def test_memory_in_use_counts_against_a_limit_but_cached_files_do_not(tmp_path, membership, limit, used):
    statistics = limit.rpartition("/")[0] + "/memory.stat"
    files = {limit: 100 * MEGABYTE, used: 90 * MEGABYTE, statistics: f"anon 1\ninactive_file {5 * MEGABYTE}"}
    assert available_bytes(system(tmp_path, membership, files)) == 15 * MEGABYTE
