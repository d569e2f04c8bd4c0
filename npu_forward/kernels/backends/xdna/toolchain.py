"""Runs the user's mlir-aie toolchain on a GEMM design: AMD's `whole_array.py`, or one that takes its flags."""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from npu_forward.errors import ForwardError, InputError
from npu_forward.kernels.backends.xdna.manifest import Tile, digest
from npu_forward.kernels.backends.xdna.system import NpuGeneration

STOCK_DESIGN = Path("programming_examples/basic/matrix_multiplication/whole_array/whole_array.py")
CORE_INPUTS, CORE_OUTPUTS = 128, 64  # the most that the tile in one core has
CORE_ROWS = 4  # the stock design shares a launch's rows among the array's rows, at least 16 each
COLUMNS: dict[NpuGeneration, int] = {"npu1": 4, "npu2": 8}
_DEVICE_FLAGS: dict[NpuGeneration, str] = {"npu1": "npu", "npu2": "npu2"}
_PRINT_VERSIONS = (
    "import importlib.metadata as m;"
    "print(sorted((d.name, d.version) for d in m.distributions() if 'aie' in (d.name or '').lower()))"
)


def python_of(checkout: Path) -> str:
    """That of the environment which mlir-aie's install script makes, or else the one on the path."""
    return shutil.which(checkout / "ironenv/bin/python") or "python3"


def _core_tile(rows: int) -> tuple[int, int]:
    """The rows and inputs of one core's tile: the tallest, since the weights are read for each `CORE_ROWS` of them.

    A core holds two tiles of each operand and a stack in 64 KiB, so one of 64 rows has room for only half the inputs.
    """
    if rows % (64 * CORE_ROWS) == 0:
        return 64, CORE_INPUTS // 2
    return (32 if rows % (32 * CORE_ROWS) == 0 else 16), CORE_INPUTS


@dataclass(frozen=True)
class Design:
    script: Path
    python: str
    digest: str  # of the script and the compilers' versions

    @classmethod
    def open(cls, script: Path, python: str) -> "Design":
        if not script.is_file():
            raise InputError(f"{script} does not exist; docs/npu.md says how to set up mlir-aie")
        script = script.resolve()
        if "/" in python:  # not resolved, since a virtual environment's Python is a link out of it
            python = str(Path(python).absolute())
        usage = _run([python, str(script), "--help"], script.parent)
        if usage.returncode:
            raise ForwardError(f"{python} cannot run {script} ({_last_line(usage)}); give mlir-aie's own with --python")
        if "--dynamic" not in usage.stdout:
            raise ForwardError(
                f"{script} has no --dynamic, so it compiles the shape into the cores and one image cannot serve a"
                " model; update mlir-aie to v1.4.4 or later"
            )
        versions = _run([python, "-c", _PRINT_VERSIONS], script.parent).stdout
        return cls(script, python, digest(script.read_bytes() + versions.encode()))

    def build(self, cache: Path, device: NpuGeneration, rows: int, tile: Tile) -> tuple[Path, Path]:
        """The xclbin and the instruction stream for one shape, from the cache if they are there."""
        built = cache.resolve() / f"{device}-{self.digest[:16]}" / f"{rows}x{tile}"
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent, prefix=".") as scratch:
                outputs = Path(scratch, "outputs")
                outputs.mkdir()
                done = _run(self._command(device, rows, tile, *_products(outputs)), Path(scratch))
                if done.returncode or not all(path.is_file() and path.stat().st_size for path in _products(outputs)):
                    log = built.with_suffix(".log")
                    log.write_text(done.stdout)
                    raise ForwardError(f"mlir-aie did not build {built.name} ({_last_line(done)}); see {log}")
                outputs.rename(built)
        return _products(built)

    def _command(self, device: NpuGeneration, rows: int, tile: Tile, xclbin: Path, stream: Path) -> list[str]:
        core_rows, core_inputs = _core_tile(rows)
        flags = {
            "--dev": _DEVICE_FLAGS[device],
            "-M": rows,
            "-K": tile.inputs,
            "-N": tile.outputs,
            "-m": core_rows,
            "-k": core_inputs,
            "-n": CORE_OUTPUTS,
            "--n-aie-cols": COLUMNS[device],
            "--b-col-maj": 1,
            "--dtype_in": "i8",
            "--dtype_out": "i32",
            "--xclbin-path": xclbin,
            "--insts-path": stream,
        }
        command = [self.python, str(self.script)]
        for flag, value in flags.items():
            command += [flag, str(value)]
        return command


def _products(folder: Path) -> tuple[Path, Path]:
    return folder / "design.xclbin", folder / "stream.bin"


def _run(command: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise InputError(f"cannot run {command[0]} ({error.strerror}); give mlir-aie's Python with --python") from None


def _last_line(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stdout.strip().splitlines()
    return lines[-1][:200] if lines else f"no output, status {done.returncode}"
