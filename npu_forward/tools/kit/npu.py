"""npu-kit's commands for the NPU."""

import json
import sys
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from npu_forward.errors import InputError, LaunchError
from npu_forward.log import logger
from npu_forward.paths import user_path
from npu_forward.runtime.options import DeviceOptions
from npu_forward.settings import read_settings
from npu_forward.tools.command import DeviceLoading, LogFormat, ModelName
from npu_forward.weight_formats import WeightChoice

if TYPE_CHECKING:
    from npu_forward.runtime.device.route_survey import Curves

AsJson = Annotated[bool, Parameter(name="--json", help="Print one JSON object.")]
_TABLE_ROWS = (1, 16, 17, 32, 64, 128, 140, 256)


def kernels(
    *,
    model: ModelName,
    device: Literal["npu1", "npu2"] | None = None,
    mlir_aie: Annotated[Path | None, Parameter(env_var="NPU_FORWARD_MLIR_AIE")] = None,
    python: str | None = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    narrow_design: Path | None = None,
    weights: WeightChoice = "auto",
    log_format: LogFormat = "text",
) -> None:
    """Build the NPU kernel families for a model, and print their folder.

    Parameters
    ----------
    device
        npu1 is XDNA1 (Ryzen 7040 and 8040), npu2 is XDNA2 (Ryzen AI 300 and later). Default: this machine's.
    mlir_aie
        A checkout of mlir-aie.
    python
        The Python that has mlir-aie installed. Default: the checkout's ironenv, or else python3.
    output
        A folder to give to --kernels, which several models can share. Default: the pack's own.
    narrow_design
        A design for the narrow family that needs no padding to 64 rows, with the flags of whole_array.py.
    weights
        Which of the model's packs.
    """
    from npu_forward.kernels.backends.xdna.build import WIDEST_ROWS, build_kernels
    from npu_forward.kernels.backends.xdna.system import find_npu
    from npu_forward.kernels.backends.xdna.toolchain import STOCK_DESIGN, Design, python_of
    from npu_forward.packs.format.names import KERNELS
    from npu_forward.runtime.device.npu import projection_shapes
    from npu_forward.runtime.importing.importer import open_pack

    npu = find_npu()
    device = device or (npu.generation if npu else None)
    if device is None:
        raise InputError("this machine has no XDNA1 or XDNA2 NPU; say which to build for with --device npu1 or npu2")
    if mlir_aie is None:
        raise InputError("give a checkout of mlir-aie with --mlir-aie or NPU_FORWARD_MLIR_AIE; see docs/npu.md")
    mlir_aie = user_path(mlir_aie)
    python = python or python_of(mlir_aie)
    stock = Design.open(mlir_aie / STOCK_DESIGN, python)
    narrow = Design.open(narrow_design, python) if narrow_design else None
    pack = open_pack(model, weights)
    folder, cache = output or pack.folder / KERNELS, read_settings().home / "npu" / "built"
    rows = [family.rows for family in pack.manifest.families] + [WIDEST_ROWS]
    built = build_kernels(folder, cache, device, projection_shapes(pack).values(), rows, stock, narrow)
    logger().info(f"built {built.summary}; `npu-kit doctor` tests them on the NPU")
    print(folder)


def doctor(
    *,
    model: Annotated[str | None, Parameter(alias="-m")] = None,
    kernels: Path | None = None,
    as_json: AsJson = False,
    log_format: LogFormat = "text",
) -> None:
    """Say whether the NPU works, by running a launch on it, and if not, what to do.

    Parameters
    ----------
    model
        Test this imported model's kernels. Default: those of every pack in the store.
    kernels
        Test this folder of kernels.
    """
    from npu_forward.packs.format.names import KERNELS
    from npu_forward.packs.store import Store
    from npu_forward.runtime.device.doctor import examine

    home = read_settings().home
    if kernels or model:
        folders = [kernels or Store(home).find(str(model)) / KERNELS]
    else:
        folders = [pack / KERNELS for pack in Store(home).packs() if (pack / KERNELS).is_dir()]
    findings = []
    for finding in examine(folders, home):
        findings.append(finding)
        if not as_json:
            print(f"{finding.result:8}{finding.check:10}{finding.detail}", flush=True)
            if finding.cure:
                print(f"{'':18}{finding.cure}")
    works = all(finding.result in ("ok", "warning") for finding in findings)
    if as_json:
        print(json.dumps({"npu_works": works, "checks": [finding._asdict() for finding in findings]}))
    else:
        print("The NPU works." if works else "The NPU cannot be used. Models still run on the CPU.")
    if not works:
        sys.exit(1)


def costs(
    *,
    model: ModelName,
    plot: Path | None = None,
    as_json: AsJson = False,
    log_format: LogFormat = "text",
    loading: DeviceLoading = None,
) -> None:
    """Measure every route, and show cost against rows with the plan chosen and the NPU's share of it.

    Parameters
    ----------
    plot
        Also draw it, into this .svg file.
    """
    from npu_forward.runtime.device.device import lease_device
    from npu_forward.runtime.device.route_survey import survey
    from npu_forward.runtime.importing.importer import open_pack
    from npu_forward.tools.kit.plot import costs_as_svg

    if plot and plot.suffix.lower() != ".svg":
        raise InputError(f"--plot writes SVG, so give a name that ends in .svg, not {plot.name}")
    options = loading or DeviceOptions()
    pack = open_pack(model, options.weights)
    lease = lease_device(pack, options)
    logger().info(lease.status)
    try:
        shapes = survey(pack, lease.launcher)
    except LaunchError as error:
        raise LaunchError(f"cannot measure the NPU: {error}") from None
    finally:
        lease.close()
    state = lease.describe()
    setting = f"{state['backend']} backend, {pack.manifest.weights} weights, {lease.threads} threads"
    if state["switch_ms"] is not None:
        setting += f"; changing hardware context adds {state['switch_ms']:.2f} ms"
    if as_json:
        listed = [curves._asdict() | {"shape": curves.shape._asdict()} for curves in shapes]
        print(json.dumps({"backend": state["backend"], "switch_ms": state["switch_ms"], "shapes": listed}))
    else:
        print(f"Milliseconds for one projection ({setting})", *map(_table, shapes), sep="\n\n")
    if plot:
        title = f"{Path(pack.manifest.source.name).name}: the cost of one projection"
        plot.write_text(costs_as_svg(title, setting, shapes), "utf-8")


def _table(curves: "Curves") -> str:
    def line(label: str, cells: list[str]) -> str:
        return f"  {label:20}" + "".join(f"{cell:>9}" for cell in cells)

    lines = [f"{curves.role}, {curves.shape.inputs} to {curves.shape.outputs}", line("rows", [*map(str, _TABLE_ROWS)])]
    for name, by_rows in (curves.routes | {"planned": curves.planned}).items():
        lines.append(line(name, [f"{by_rows[rows - 1]:.3f}" for rows in _TABLE_ROWS]))
    if any("shared" in name for name in curves.routes):
        lines.append(line("NPU's share", [f"{curves.npu_shares[rows - 1]:.0%}" for rows in _TABLE_ROWS]))
    label, first = "plan", 1
    for plan, run in groupby(curves.plans):
        last = first + len(list(run)) - 1
        lines.append(f"  {label:20}{first:3} to {last:3} rows: {plan}")
        label, first = "", last + 1
    return "\n".join(lines)
