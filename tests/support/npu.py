"""Helpers for tests that run on an NPU, real or in the rig."""

import os
from pathlib import Path

import pytest

from npu_forward.runtime.device.npu import projection_shapes
from npu_forward.scheduler.costs import CPU, CostBook, Shape
from npu_forward.tools.kit import npu as npu_commands


def mlir_aie():
    if "NPU_FORWARD_MLIR_AIE" not in os.environ:
        pytest.fail("set NPU_FORWARD_MLIR_AIE to a checkout of mlir-aie; see docs/npu.md", pytrace=False)
    return Path(os.environ["NPU_FORWARD_MLIR_AIE"])


def with_kernels(model, weights="int8", **options):
    """Builds kernels into the model's pack."""
    npu_commands.kernels(model=str(model), mlir_aie=mlir_aie(), weights=weights, **options)
    return model


def prefer_the_npu(engine, passes_before_upload=0):
    """Seed the costs so that `auto` chooses the NPU even where it is slower."""
    router, cpu_ms = engine.batcher.forward.lease.launcher.router, 1e6
    sizes = set(projection_shapes(engine.pack).values())
    shapes = [Shape(inputs, outputs, bits) for inputs, outputs in sizes for bits in (4, 5, 6, 8)]
    router.book = CostBook(uploads=[passes_before_upload * cpu_ms / min(shape.megabytes for shape in shapes)] * 9)
    for shape in shapes * 3:
        for power in range(12):
            router.costs(shape).record(CPU, 2**power, cpu_ms)
        for width in router.routes.widths:
            router.costs(shape).record(width, width, width**0.5 / 1e3)
    return engine
