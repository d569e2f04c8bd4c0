"""npu-kit: everything around running a model."""

from npu_forward.tools.command import new_app, run_app
from npu_forward.tools.kit import bench, evaluate, npu, packs

app = new_app("npu-kit", "Manage packs and NPU kernels, and measure this machine.")
_PACK_COMMANDS = packs.import_, packs.list_, packs.inspect, packs.verify, packs.remove, evaluate.eval_
_MACHINE_COMMANDS = npu.kernels, npu.doctor, npu.costs, bench.bench
for command in (*_PACK_COMMANDS, *_MACHINE_COMMANDS):
    app.command(command)


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
