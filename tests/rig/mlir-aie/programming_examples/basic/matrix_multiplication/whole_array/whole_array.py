"""A stand-in for mlir-aie's GEMM example. It takes the same flags and refuses the same shapes, and compiles nothing.

Its array image and instruction stream are the `design` and `stream` structs of fake_driver.c. Where there is an
xclbinutil, the image goes into a real xclbin with mlir-aie's kernel signature.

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
    rules = {
        "tiles do not suit the int8 kernel": m % 16 == 0 and k % 8 == 0 and n % 16 == 0,
        "tiles do not fit a core's memory": 2 * (m * k + k * n + 4 * m * n) + 3328 <= 65536,
        "the device has too few columns": given.n_aie_cols <= (4 if given.dev == "npu" else 8),
        "M does not fill the array's rows": given.M % (m * CORE_ROWS) == 0,
        "K is no multiple of k": given.K % k == 0,
        "N does not fill the array's columns": given.N % (n * given.n_aie_cols * 4 // CORE_ROWS) == 0,
        "output paths must be absolute": given.xclbin_path.is_absolute() and given.insts_path.is_absolute(),
        "the compiler crashed": str(given.N) != os.environ.get("STAND_IN_FAILS"),
    }
    for complaint, holds in rules.items():
        if not holds:
            sys.exit(complaint)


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
    given.insts_path.write_bytes(image + struct.pack("3I", given.M, given.K, given.N))
    if shutil.which("xclbinutil"):
        write_xclbin(given.xclbin_path, image.ljust(256, b"\0"), given.n_aie_cols)
    else:
        given.xclbin_path.write_bytes(b"xclbin2\0" + image)


if __name__ == "__main__":
    main()
