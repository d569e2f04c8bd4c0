"""Builds the kernel families for a model's shapes, and installs them whole or not at all."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from filelock import FileLock

from npu_forward.errors import ModelError
from npu_forward.files import write_whole
from npu_forward.kernels.backends.xdna.manifest import (
    MANIFEST,
    BuiltFamily,
    File,
    KernelManifest,
    Limits,
    Tile,
    digest,
    read_kernels,
)
from npu_forward.kernels.backends.xdna.system import NpuGeneration
from npu_forward.kernels.backends.xdna.toolchain import COLUMNS, CORE_INPUTS, CORE_OUTPUTS, CORE_ROWS, Design
from npu_forward.kernels.program.buffers import round_up
from npu_forward.progress import track

_LEAST_ROWS = 16  # of a core's tile


def build_kernels(
    folder: Path,
    cache: Path,
    device: NpuGeneration,
    shapes: Iterable[tuple[int, int]],
    family_rows: Sequence[int],
    stock: Design,
    narrow: Design | None = None,
) -> KernelManifest:
    """`narrow` builds the narrowest family at its true rows, by sharing the outputs among all cores.

    Shapes that the folder already has from the same toolchain stay, so that several models can use it.
    """
    designs: dict[int, tuple[int, Design]] = {}  # by physical rows
    for rows in sorted(family_rows):
        if narrow and not designs:
            designs[round_up(rows, _LEAST_ROWS)] = rows, narrow
        else:
            designs.setdefault(round_up(rows, _LEAST_ROWS * CORE_ROWS), (rows, stock))
    output_step = CORE_OUTPUTS * COLUMNS[device] * (CORE_ROWS if narrow else 1)
    limits = Limits(input_step=CORE_INPUTS, output_step=output_step)
    toolchain = digest(repr((device, [(rows, design.digest) for rows, design in designs.values()])).encode())
    tiles = {limits.tile(*shape) for shape in shapes}
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "build.lock"):
        old = None
        with contextlib.suppress(ModelError):
            old = read_kernels(folder)
        if old and old.toolchain == toolchain:
            tiles |= set(map(Tile.named, old.families[0].streams))
        ordered = sorted(tiles)
        jobs = [(physical_rows, tile) for physical_rows in designs for tile in ordered]
        built = {job: designs[job[0]][1].build(cache, device, *job) for job in track(jobs, "building NPU kernels")}
        families = [
            BuiltFamily(
                rows=rows,
                physical_rows=physical_rows,
                xclbin=_install(built[physical_rows, ordered[0]][0], folder, f"{rows}-rows"),
                streams={str(tile): _install(built[physical_rows, tile][1], folder, str(tile)) for tile in ordered},
            )
            for physical_rows, (rows, _) in designs.items()
        ]
        manifest = KernelManifest(device=device, toolchain=toolchain, limits=limits, families=families)
        write_whole(folder / MANIFEST, manifest.model_dump_json(indent=2).encode())
        for file in set(old.files if old else ()) - set(manifest.files):
            (folder / file.name).unlink(missing_ok=True)
    return manifest


def _install(source: Path, folder: Path, stem: str) -> File:
    """Under a name that follows from its content, so that it replaces nothing that the old manifest lists."""
    content = source.read_bytes()
    file = File(name=f"{stem}-{digest(content)[:12]}{source.suffix}", sha256=digest(content))
    write_whole(folder / file.name, content)
    return file
