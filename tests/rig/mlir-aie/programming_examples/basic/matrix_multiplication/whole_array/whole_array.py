"""A stand-in for mlir-aie's GEMM example. It takes the same flags and refuses the same shapes, and compiles nothing.

Its array image is the `design` struct of fake_driver.c. Where there is an xclbinutil, that goes into a real xclbin with
mlir-aie's kernel signature. Its instruction stream has the real format and makes the real design's transfers, within
the limits of a buffer descriptor. The first operation carries the `stream` struct, which is all that the driver reads.

STAND_IN_LOG names a file that gets each command line; STAND_IN_FAILS is an -N that fails to build.
"""

import argparse
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

CORE_ROWS = 4  # how many of the array's rows share out M. A true 16-row design has 1.
ACTIVATIONS, WEIGHTS, SUMS = 0, 1, 2  # the buffer arguments
MULTIPLY_BLOCKS = {"npu": (4, 8, 8), "npu2": (8, 8, 8)}  # r, s and t of the int8 instruction
ROW_BLOCKS_AT_ONCE = {"npu": 4, "npu2": 2}  # that the int8 kernel multiplies by two blocks of columns
STACK, RUNTIME_PARAMETERS = 0xD00, 8  # bytes of a core's memory


def parse():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--dev", choices=["npu", "npu2"], required=True)
    for flag in ("-M", "-K", "-N", "-m", "-k", "-n"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--dynamic", nargs="+")
    parser.add_argument("--n-aie-cols", type=int, choices=[1, 2, 4, 8], required=True)
    parser.add_argument("--b-col-maj", choices=["1"], required=True)
    parser.add_argument("--dtype_in", choices=["i8"], required=True)
    parser.add_argument("--dtype_out", choices=["i32"], required=True)
    parser.add_argument("--xclbin-path", type=Path, required=True)
    parser.add_argument("--insts-path", type=Path, required=True)
    return parser.parse_args()


def check(given):
    m, k, n = given.m, given.k, given.n
    r, s, t = MULTIPLY_BLOCKS[given.dev]
    rules = {
        "tiles do not suit the int8 kernel": m % (ROW_BLOCKS_AT_ONCE[given.dev] * r) == k % s == n % (2 * t) == 0,
        "tiles do not fit a core's memory": 2 * (m * k + k * n + 4 * m * n) + STACK + RUNTIME_PARAMETERS <= 64 << 10,
        "tiles do not fit a memory tile": 2 * (m * k + k * n + 4 * 4 * m * n) <= 512 << 10,
        "M, K and N must be positive": min(given.M, given.K, given.N) > 0,
        "a buffer has 2**31 elements or more": max(given.M * given.K, given.K * given.N, given.M * given.N) < 2**31,
        "the device has too few columns": given.n_aie_cols <= (4 if given.dev == "npu" else 8),
        "M does not fill the array's rows": given.M % (m * CORE_ROWS) == 0,
        "K is no multiple of k": given.K % k == 0,
        "N does not fill the array's columns": given.N % (n * given.n_aie_cols * 4 // CORE_ROWS) == 0,
        "output paths must be absolute": given.xclbin_path.is_absolute() and given.insts_path.is_absolute(),
        "the compiler crashed": str(given.N) != os.environ.get("STAND_IN_FAILS"),
    }
    require(rules)


def require(rules):
    for complaint, holds in rules.items():
        if not holds:
            sys.exit(complaint)


def transfer(column, argument, offset, sizes, strides):
    """Three operations. There are four sizes, outermost first, and a stride for each but the innermost, in bytes."""
    repeats, outer, middle, inner_bytes = sizes
    # A dimension of one has no stride to limit.
    strides = [stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=False)]
    require(
        {
            "a transfer is not in whole words": not any(value % 4 for value in (offset, inner_bytes, *strides)),
            "a transfer repeats over 64 times": repeats <= 64,
            "a transfer's inner size is over 1023": max(middle, inner_bytes // 4) <= 1023,
            "a transfer's stride is over 2**20 words": max(strides) <= 4 << 20,
        }
    )
    repeat_step, outer_step, middle_step = (max(stride // 4 - 1, 0) for stride in strides)
    stepping = (repeats - 1) << 20 | repeat_step if strides[0] else 0
    descriptor = [outer * middle * inner_bytes // 4, offset, 0, inner_bytes // 4 << 20, middle << 20 | middle_step]
    descriptor += [outer_step, stepping, 1 << 25]
    address = (column << 25) + 0x1D000 + 32 * argument
    queue = (column << 25) + (0x1D204 if argument == SUMS else 0x1D214)
    return [
        [0x01, 0, address, 48, *descriptor],
        [0x81, 48, 0, 0, 0, 0, address + 4, 0, argument, 0, offset, 0],
        [0x00, 0, queue, 0, (repeats - 1) << 16 | argument, 24],
    ]


def instructions(given, image):
    M, K, N, m, k = given.M, given.K, given.N, given.m, given.k  # noqa: N806
    n = given.n * 4 // CORE_ROWS  # the outputs that one column of cores takes at a time
    block_rows, across = m * CORE_ROWS, n * given.n_aie_cols
    operations = [[0x01, 0, 0, 48, *struct.unpack("5I", image), M, K, N]]
    for block in range(M // block_rows):
        for column in range(given.n_aie_cols):
            offset = (block * block_rows * N + column * n) * 4
            operations += transfer(column, SUMS, offset, (1, N // across, block_rows, n * 4), (0, across * 4, N * 4))
            if column < CORE_ROWS:
                offset = (block * block_rows + column * m) * K
                operations += transfer(column, ACTIVATIONS, offset, (N // across, K // k, m, k), (0, k, K))
            operations += transfer(column, WEIGHTS, column * n * K, (N // across, K // k, n, k), (across * K, k, K))
    words = [word for operation in operations for word in operation]
    header = [0x06030100, 0x100 | given.n_aie_cols, len(operations), 4 * (4 + len(words))]
    return struct.pack(f"<{4 + len(words)}I", *header, *words)


def write_xclbin(path, image, columns):
    def argument(name, kind, offset, memory=None):
        place = {"address-qualifier": "GLOBAL", "memory-connection": memory} if memory else {}
        return {"name": name, "type": kind, "offset": hex(offset), "address-qualifier": "SCALAR"} | place

    arguments = [argument("opcode", "uint64_t", 0), argument("instr", "char *", 8, "SRAM")]
    arguments += [argument("ninstr", "uint32_t", 16)]
    arguments += [argument(f"bo{index}", "void*", 20 + 8 * index, "HOST") for index in range(5)]
    kernel = {"name": "MLIR_AIE", "type": "dpu", "arguments": arguments, "instances": [{"name": "MLIRAIE"}]}
    kernel["extended-data"] = {"subtype": "DPU", "functional": "0", "dpu_kernel_id": "0x901"}
    bank = {"m_type": "MEM_DRAM", "m_used": "1", "m_base_address": "0x4000000"}
    banks = [bank | {"m_tag": "HOST", "m_sizeKB": "0x10000"}, bank | {"m_tag": "SRAM", "m_sizeKB": "0xc000"}]
    group = {"name": "DPU", "type": "PRIMARY", "pdi_id": "0x01", "dpu_kernel_ids": ["0x901"]}
    pdi = {"uuid": str(uuid.uuid4()), "file_name": "./image.pdi", "cdo_groups": [group | {"pre_cdo_groups": ["0xC1"]}]}
    partition = {"name": "QoS", "operations_per_cycle": "2048", "inference_fingerprint": "1", "PDIs": [pdi]}
    partition |= {"pre_post_fingerprint": "1", "partition": {"column_width": columns, "start_columns": [0]}}
    sections = {
        "memory.json": {"mem_topology": {"m_count": "2", "m_mem_data": banks}},
        "kernel.json": {"ps-kernels": {"kernels": [kernel]}},
        "partition.json": {"aie_partition": partition},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "image.pdi").write_bytes(image)
        for name, content in sections.items():
            Path(folder, name).write_text(json.dumps(content))
        line = ["xclbinutil", "--add-replace-section", "MEM_TOPOLOGY:JSON:memory.json", "--add-kernel", "kernel.json"]
        line += ["--add-replace-section", "AIE_PARTITION:JSON:partition.json", "--force", "--quiet", "--output", path]
        subprocess.run(line, cwd=folder, check=True)


def main():
    given = parse()
    if log := os.environ.get("STAND_IN_LOG"):
        with Path(log).open("a") as file:
            print(*sys.argv[1:], file=file)
    check(given)
    image = struct.pack("5I", CORE_ROWS, given.n_aie_cols, given.m, given.k, given.n)
    given.insts_path.write_bytes(instructions(given, image))
    if shutil.which("xclbinutil"):
        write_xclbin(given.xclbin_path, image.ljust(256, b"\0"), given.n_aie_cols)
    else:
        given.xclbin_path.write_bytes(b"xclbin2\0" + image)


if __name__ == "__main__":
    main()
