"""The real pyxrt, XRT and XDNA plugin from Debian, over a fake kernel driver, in a folder of their own.

    python3 tests/rig/rig.py setup
    python3 tests/rig/rig.py run [--device npu1] npu-run -m MODEL --backend xdna "Hello"

The folder is $NPU_FORWARD_RIG, or build/rig. Only the standard library is used here, and root is not needed.
"""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
FOLDER = Path(os.environ.get("NPU_FORWARD_RIG") or PROJECT / "build" / "rig").resolve()
TREE = FOLDER / "tree"
TOOLCHAIN = HERE / "mlir-aie"
DEVICES = {
    "npu1": {"vbnv": "RyzenAI-npu1", "device": "0x1502", "revision": "0x00", "fw_version": "1.5.5.391"},
    "npu2": {"vbnv": "NPU Strix", "device": "0x17f0", "revision": "0x10", "fw_version": "1.1.2.64"},
}
_SUITE, _PYTHON = "trixie", "3.13"
_PACKAGES = ["python3-xrt", "libxrt2", "libxrt-npu2", "libxrt-utils", "libxrt-utils-npu", "linux-libc-dev"]
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_REPLACED = {"bin", "dev", "etc", "lib", "lib32", "lib64", "libx32", "proc", "sbin", "sys", "usr"}
_METADATA = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
_REQUIREMENTS = _METADATA["dependencies"] + [
    name for name in _METADATA["optional-dependencies"]["test"] if name.startswith(("pytest", "hypothesis"))
]
_READY = FOLDER / "ready"  # lists the requirements that are installed


def why_impossible():
    """Why this machine cannot have the rig, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the rig needs x86-64 Linux"
    if missing := [tool for tool in ("apt-get", "dpkg", "gcc", "bwrap") if not shutil.which(tool)]:
        return f"the rig needs {', '.join(missing)} (on Debian: apt-get install gcc libc6-dev bubblewrap)"
    if subprocess.run(["bwrap", "--unshare-user", "--ro-bind", "/", "/", "true"], capture_output=True).returncode:
        return "the rig needs user namespaces, which are not allowed here"
    return None


def why_unavailable():
    if not (_READY.exists() and set(_REQUIREMENTS) <= set(_READY.read_text().splitlines())):
        return why_impossible() or "the rig is not set up for this checkout; run: python3 tests/rig/rig.py setup"
    return why_impossible()


def set_up(mirror):
    if reason := why_impossible():
        sys.exit(reason)
    _READY.unlink(missing_ok=True)
    shutil.rmtree(TREE, ignore_errors=True)
    TREE.mkdir(parents=True)
    _unpack_debian(mirror or _system_mirror())
    target = ["--target", TREE / f"usr/local/lib/python{_PYTHON}/dist-packages", "--python-version", _PYTHON]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    subprocess.run([*pip, *target, *_REQUIREMENTS], check=True)
    for device in DEVICES:
        _write_sysfs(device)
    (FOLDER / "xrt.ini").write_text("[Debug]\nforce_driver_sync=true\n")  # or syncs never reach the driver
    (FOLDER / "accel0").touch()
    for name in ("hosts", "resolv.conf"):
        shutil.copyfile(f"/etc/{name}", TREE / "etc" / name)
    (TREE / "etc/ssl").mkdir(exist_ok=True)
    _READY.write_text("\n".join(_REQUIREMENTS))
    subprocess.run(command(["python3", "-c", "import pyxrt; pyxrt.device(0)"]), check=True)
    print(f"the rig is ready in {FOLDER}")


def _system_mirror():
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    return mirrors[0] if mirrors else sys.exit("apt knows no Debian mirror; run apt-get update, or give --mirror")


def _unpack_debian(mirror):
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        state.chmod(0o755)  # apt downloads as a user of its own
        for folder in ("lists/partial", "cache/archives/partial", "empty"):
            (state / folder).mkdir(parents=True)
        (state / "status").touch()
        sources = [f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n" for suite in (_SUITE, f"{_SUITE}-backports")]
        (state / "sources.list").write_text("".join(sources))
        places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "empty", "State::Lists": "lists"}
        places |= {"Cache": "cache", "State::status": "status"}
        apt = ["apt-get", "-qq", *(f"-oDir::{key}={state / place}" for key, place in places.items())]
        subprocess.run([*apt, "update"], check=True)
        packages = [f"{package}/{_SUITE}-backports" for package in _PACKAGES]
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for archive in state.glob("cache/archives/*.deb"):
            subprocess.run(["dpkg", "-x", archive, TREE], check=True)


def _write_sysfs(device):
    sysfs, address = TREE / f"sys-{device}", "0000:c5:00.1"
    function, driver = sysfs / "devices/pci0000:00" / address, sysfs / "bus/pci/drivers/amdxdna"
    for folder in (function / "accel/accel0", driver, sysfs / "bus/pci/devices", sysfs / "devices/system"):
        folder.mkdir(parents=True)
    for name, value in (DEVICES[device] | {"vendor": "0x1022", "device_type": "0"}).items():
        (function / name).write_text(f"{value}\n")
    links = {driver / address: function, sysfs / "bus/pci/devices" / address: function, function / "driver": driver}
    for link, target in links.items():
        link.symlink_to(os.path.relpath(target, link.parent))


def _fake_driver():
    source = HERE / "fake_driver.c"
    library = FOLDER / f"fake-driver-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"
    if not library.exists():
        flags = ["-O3", "-march=native", "-Wall", "-shared", "-fPIC", "-D__counted_by(member)="]
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            headers, built = Path(scratch), Path(scratch, "driver.so")
            (headers / "drm").mkdir()
            for name in ("amdxdna_accel.h", "drm.h"):  # the driver's own definitions
                shutil.copyfile(TREE / "usr/include/drm" / name, headers / "drm" / name)
            (headers / "drm/drm_mode.h").touch()  # about displays, and needs a newer system's headers
            subprocess.run(["gcc", *flags, f"-I{headers}", "-o", built, source], check=True)
            built.replace(library)
    return library


def command(arguments, device="npu2", home=FOLDER / "home", node_is_open=True, **variables):
    """The command line that runs `arguments` in the rig. The user's own folders keep their paths."""
    if arguments[0] in _METADATA["scripts"]:
        module, function = _METADATA["scripts"][arguments[0]].split(":")
        arguments = ["python3", "-c", f"import {module}; {module}.{function}()", *arguments[1:]]
    # XRT ignores XRT_INI_PATH for root.
    line = ["bwrap", "--unshare-user", "--uid", "1000", "--gid", "1000", "--die-with-parent"]
    for folder in Path("/").iterdir():
        line += ["--bind-try", folder, folder] if folder.is_dir() and folder.name not in _REPLACED else []
    line += ["--ro-bind", TREE / "usr", "/usr", "--ro-bind", TREE / "etc", "/etc"]
    line += ["--ro-bind-try", "/etc/ssl", "/etc/ssl", "--ro-bind", TREE / f"sys-{device}", "/sys"]
    line += ["--ro-bind", "/sys/devices/system", "/sys/devices/system", "--proc", "/proc", "--dev", "/dev"]
    line += ["--bind" if node_is_open else "--ro-bind", FOLDER / "accel0", "/dev/accel/accel0"]
    for name in ("bin", "lib", "lib64"):
        line += ["--symlink", f"usr/{name}", f"/{name}"]
    environment = {
        "PATH": "/usr/bin",
        "LD_PRELOAD": _fake_driver(),
        "XRT_INI_PATH": FOLDER / "xrt.ini",
        "PYTHONPATH": PROJECT,
        "PYTHONPYCACHEPREFIX": FOLDER / "bytecode",
        "NUMBA_CACHE_DIR": FOLDER / "compiled",
        "NPU_FORWARD_HOME": home,  # never the user's own: the rig's kernels and costs are worthless on a real NPU
        "NPU_FORWARD_MLIR_AIE": TOOLCHAIN,
        "RIG_DEVICE": device,
    }
    for name, value in (environment | variables).items():
        line += ["--setenv", name, value]
    return [str(word) for word in [*line, "--", *arguments]]


def run(arguments, device):
    """A command that loads a model gets stand-in kernels for it first."""
    if reason := why_unavailable():
        sys.exit(reason)
    scanner = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    scanner.add_argument("-m", "--model")
    scanner.add_argument("--kernels")
    named = scanner.parse_known_args(arguments)[0]
    if arguments[0] in _METADATA["scripts"] and named.model and not named.kernels and arguments[1] != "kernels":
        kernels = FOLDER / "kernels" / device
        build = command(["npu-kit", "kernels", "-m", named.model, "-o", kernels], device)
        if status := subprocess.run(build, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode:
            sys.exit(status)
        arguments = [*arguments, "--kernels", kernels]
    os.execvp("bwrap", command(arguments, device))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("setup").add_argument("--mirror", help="a Debian mirror (default: the one that apt uses)")
    runner = actions.add_parser("run")
    runner.add_argument("--device", choices=DEVICES, default="npu2")
    runner.add_argument("program")
    runner.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.action == "setup":
        set_up(options.mirror)
    else:
        run([options.program, *options.arguments], options.device)


if __name__ == "__main__":
    main()
