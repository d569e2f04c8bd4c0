"""Checks each thing that a launch on the NPU needs, in order, and ends by running one."""

import grp
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from npu_forward.errors import ForwardError
from npu_forward.kernels.backends.xdna import xrt
from npu_forward.kernels.backends.xdna.manifest import read_kernels
from npu_forward.kernels.backends.xdna.system import HEAP_BYTES, MEMLOCK_CURE, Npu, find_npu, memlock_limit
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.vector.dots import FORM
from npu_forward.machine import usable_cores
from npu_forward.runtime.device.npu import fitting_kernels, open_npu

_LEAST_MEMLOCK = 2 * HEAP_BYTES


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    cure: str = ""


def examine(folders: Sequence[Path], home: Path) -> Iterator[Finding]:
    """`folders` hold the kernels to launch."""
    npu, findings = find_npu(), []
    for finding in [*check_device(npu), _check_memlock(), _check_pyxrt()]:
        findings.append(finding)
        yield finding
    can_launch = all(finding.result != "failed" for finding in findings)
    if not folders:
        yield Finding("kernels", "failed", "no model has NPU kernels", "build them with `npu-kit kernels -m MODEL`")
        yield Finding("launch", "skipped", "there are no kernels to launch")
    for folder in folders:
        yield from _check_kernels(folder, home, can_launch)
    speed = "" if FORM == "avx512-vnni" else "; Ryzen AI chips have AVX-512 VNNI, which is faster"
    yield Finding("cpu", "ok", f"{usable_cores()} cores, {FORM} kernels{speed}")


def check_device(npu: Npu | None) -> Iterator[Finding]:
    if npu is None:
        cure = "if this is a Ryzen AI machine, turn on the NPU (or IPU) in its BIOS; a virtual machine cannot use it"
        yield Finding("device", "failed", "no Ryzen AI NPU is on the PCI bus", cure)
        return
    if npu.generation is None:
        yield Finding("device", "failed", f"{npu.name} is neither XDNA1 nor XDNA2", "use the CPU; it needs no set-up")
        return
    yield Finding("device", "ok", f"{npu.name} ({npu.generation}) at {npu.address}")
    if npu.driver is None or npu.node is None:
        cure = "use Linux 6.14 or later, or amdxdna-dkms, with the IOMMU on; `sudo dmesg | grep amdxdna` says why"
        yield Finding("driver", "failed", "amdxdna has not taken the device", cure)
        cure = "the driver also stops if /lib/firmware/amdnpu is missing or too old: update linux-firmware and reboot"
        yield Finding("firmware", "failed", "not running", cure)
        return
    yield Finding("driver", "ok", npu.driver)
    if npu.firmware:
        yield Finding("firmware", "ok", npu.firmware)
    else:
        yield Finding("firmware", "warning", "the driver gives no version", "update the driver and linux-firmware")
    yield _check_node(npu.node)


def _check_node(node: Path) -> Finding:
    if not node.exists():
        return Finding("node", "failed", f"{node} is missing", f"in a container, pass it in with --device {node}")
    if os.access(node, os.R_OK | os.W_OK):
        return Finding("node", "ok", f"{node} can be opened")
    names = {group.gr_gid: group.gr_name for group in grp.getgrall() if group.gr_gid}
    group = names.get(node.stat().st_gid, "render")
    cure = f"run `sudo usermod -aG {group} $USER` and log in again"
    return Finding("node", "failed", f"no permission to open {node}", cure)


def _check_memlock() -> Finding:
    limit = memlock_limit()
    if limit is None:
        return Finding("memlock", "ok", "unlimited")
    if limit < _LEAST_MEMLOCK:
        detail = f"{limit >> 20} MB, and XRT alone locks {HEAP_BYTES >> 20} MB"
        return Finding("memlock", "failed", detail, MEMLOCK_CURE)
    return Finding("memlock", "warning", f"{limit >> 20} MB; weights past that cannot stay on the NPU", MEMLOCK_CURE)


def _failure(check: str, error: ForwardError) -> Finding:
    detail, _, cure = str(error).partition("; ")
    return Finding(check, "failed", detail, cure or "`sudo dmesg | grep amdxdna` may say why")


def _check_pyxrt() -> Finding:
    try:
        path = xrt.import_pyxrt().__file__
    except ForwardError as error:
        return _failure("pyxrt", error)
    return Finding("pyxrt", "ok", f"{path}, for Python {sys.version_info.major}.{sys.version_info.minor}")


def _check_kernels(folder: Path, home: Path, can_launch: bool) -> Iterator[Finding]:
    try:
        kernels = read_kernels(folder)
    except ForwardError as error:
        yield _failure("kernels", error)
        can_launch = False
    else:
        yield Finding("kernels", "ok", f"{folder}: {kernels.summary}")
    if not can_launch:
        yield Finding("launch", "skipped", "mend what failed above")
        return
    team = Team(usable_cores())
    try:
        shapes: set[tuple[int, int]] = set(kernels.tiles)
        kernels = fitting_kernels(folder, shapes, auto=False)
        streams = open_npu(team, folder, kernels, shapes, home, auto=False, remembers=False).verify()
        yield Finding("launch", "ok", f"{streams} streams ran on the NPU and matched the CPU bit for bit")
    except ForwardError as error:
        yield _failure("launch", error)
    finally:
        team.close()
