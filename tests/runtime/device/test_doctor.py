"""What the rig cannot stage: machines whose NPU never opens."""

import sys

import pytest

from npu_forward.kernels.backends.xdna.system import find_npu
from npu_forward.kernels.backends.xdna.xrt import why_not_importable
from npu_forward.runtime.device.doctor import check_device

MINOR = sys.version_info.minor


@pytest.mark.parametrize(
    ("vendor", "device", "bound", "failures"),
    [
        ("0x8086", "0x17f0", False, {"device": "BIOS"}),
        ("0x1022", "0x17f1", True, {"device": "use the CPU"}),
        ("0x1022", "0x1502", False, {"driver": "Linux 6.14", "firmware": "update linux-firmware"}),
        ("0x1022", "0x17f0", True, {"node": "--device /dev/accel/accel99"}),
    ],
)
def test_each_failure_comes_with_its_cure(tmp_path, vendor, device, bound, failures):
    function = tmp_path / "bus/pci/devices/0000:c5:00.1"
    function.mkdir(parents=True)
    for name, value in {"vendor": vendor, "device": device, "fw_version": "1.0.0.63"}.items():
        (function / name).write_text(f"{value}\n")
    if bound:
        (function / "accel/accel99").mkdir(parents=True)
        (function / "driver").symlink_to("../../drivers/amdxdna")
    cures = {each.check: each.cure for each in check_device(find_npu(tmp_path)) if each.result != "ok"}
    assert cures.keys() == failures.keys()
    assert all(words in cures[check] for check, words in failures.items())


@pytest.mark.parametrize(
    ("installed", "words"),
    [
        (None, "pyxrt is not installed"),
        (f"usr/lib/python3/dist-packages/pyxrt.cpython-3{MINOR + 1}-x.so", f"`python3.{MINOR + 1} -m venv"),
        (f"opt/xilinx/xrt/python/pyxrt.cpython-3{MINOR}-x.so", "is not on this Python's path"),
    ],
)
def test_a_missing_pyxrt_is_told_from_one_for_another_python(tmp_path, installed, words):
    if installed:
        (tmp_path / installed).parent.mkdir(parents=True)
        (tmp_path / installed).touch()
    assert words in why_not_importable(ModuleNotFoundError(), tmp_path)
