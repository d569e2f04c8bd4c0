"""npu-kit: everything around running a model."""

from npu_forward.tools import kit_bench, kit_npu, kit_packs
from npu_forward.tools.command import new_app, run_app

app = new_app("npu-kit", "Manage packs and NPU kernels, and measure this machine.")
kit_packs.register(app)
kit_npu.register(app)
app.command(kit_bench.bench)


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
