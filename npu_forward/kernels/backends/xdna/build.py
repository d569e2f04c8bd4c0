"""Builds the kernel families for a model's shapes, and installs them whole or not at all."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from npu_forward.errors import ForwardError, ModelError
from npu_forward.files import write_whole
from npu_forward.kernels.backends.xdna.instructions import Access, UnknownStreamError, accesses
from npu_forward.kernels.backends.xdna.manifest import (
    MANIFEST,
    SUM_BYTES,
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
from npu_forward.log import logger
from npu_forward.progress import track

WIDEST_ROWS = 256  # of the family that is built beside a pack's own. It reads the weights half as often as 128 do.
_LEAST_ROWS = 16  # of a core's tile


class _Wanted(NamedTuple):
    """A family to build."""

    rows: int
    design: Design


class _Products(NamedTuple):
    xclbin: Path
    stream: Path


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

    Shapes that the folder already has stay, so that several models can use it.
    """
    wanted = _families(family_rows, stock, narrow)
    output_step = CORE_OUTPUTS * COLUMNS[device] * (CORE_ROWS if narrow else 1)
    limits = Limits(input_step=CORE_INPUTS, output_step=output_step)
    designs = [(family.rows, family.design.digest) for family in wanted.values()]
    toolchain = digest(repr((device, designs)).encode())
    tiles = set()
    for shape in shapes:
        tiles |= {limits.tile(*shape), *limits.cut_tiles(*shape).values()}
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "build.lock"):
        old = None
        with contextlib.suppress(ModelError):
            old = read_kernels(folder)
        if old and (old.device, old.limits) == (device, limits):
            tiles |= old.tiles
        built: dict[int, dict[Tile, _Products]] = {physical_rows: {} for physical_rows in wanted}
        jobs = [(physical_rows, tile) for physical_rows in wanted for tile in sorted(tiles)]
        for physical_rows, tile in track(jobs, "building NPU kernels"):
            products = wanted[physical_rows].design.build(cache, device, physical_rows, tile)
            built[physical_rows][tile] = _Products(*products)
        _confirm_arguments(built)
        families = [_install_family(folder, wanted[rows].rows, rows, built[rows]) for rows in wanted]
        manifest = KernelManifest(device=device, toolchain=toolchain, limits=limits, families=families)
        write_whole(folder / MANIFEST, manifest.model_dump_json(indent=2).encode())
        if old:
            for file in set(old.files) - set(manifest.files):
                (folder / file.name).unlink(missing_ok=True)
    return manifest


def _families(family_rows: Sequence[int], stock: Design, narrow: Design | None) -> dict[int, _Wanted]:
    """By physical rows, narrowest first. Of two that are padded alike, the narrower stays."""
    families: dict[int, _Wanted] = {}
    for rows in sorted(family_rows):
        if narrow and not families:
            families[round_up(rows, _LEAST_ROWS)] = _Wanted(rows, narrow)
        else:
            families.setdefault(round_up(rows, _LEAST_ROWS * CORE_ROWS), _Wanted(rows, stock))
    return families


def _confirm_arguments(built: Mapping[int, Mapping[Tile, _Products]]) -> None:
    """Each stream must read all of the activations and weights, write all of the sums, and touch nothing beyond."""
    unknown = []
    for rows, by_tile in built.items():
        for tile, products in by_tile.items():
            try:
                found = accesses(products.stream.read_bytes())
            except UnknownStreamError as error:
                unknown.append(error)
                continue
            expected = {
                0: Access(is_written=False, size=rows * tile.inputs),
                1: Access(is_written=False, size=tile.size),
                2: Access(is_written=True, size=rows * tile.outputs * SUM_BYTES),
            }
            if found != expected:
                raise ForwardError(
                    f"the stream {products.stream} {_in_words(found)}, but a launch {_in_words(expected)};"
                    " build with another design or version of mlir-aie"
                )
    if unknown:
        logger().warning(f"{len(unknown)} stream(s) could not be read ({unknown[0]}); only the NPU can test them")


def _in_words(by_argument: Mapping[int, Access]) -> str:
    return ", ".join(
        f"{'writes' if access.is_written else 'reads'} {access.size} bytes of buffer {argument}"
        for argument, access in sorted(by_argument.items())
    )


def _install_family(folder: Path, rows: int, physical_rows: int, built: Mapping[Tile, _Products]) -> BuiltFamily:
    """The array's image does not depend on the shape, so the first one serves them all."""
    return BuiltFamily(
        rows=rows,
        physical_rows=physical_rows,
        xclbin=_install(built[min(built)].xclbin, folder, f"{rows}-rows"),
        streams={str(tile): _install(products.stream, folder, str(tile)) for tile, products in built.items()},
    )


def _install(source: Path, folder: Path, stem: str) -> File:
    """Under a name that follows from its content, so that it replaces nothing that the old manifest lists."""
    content = source.read_bytes()
    file = File(name=f"{stem}-{digest(content)[:12]}{source.suffix}", sha256=digest(content))
    write_whole(folder / file.name, content)
    return file
