"""One pass of a few lengths on `cpu`, and on `emulate` with the split on and off."""

import argparse
import os

from benchmarks.cliff import pass_ms
from npu_forward import Engine

ROWS = (16, 17, 48, 128)
ROUTES = [("cpu", ""), ("emulate", "1"), ("emulate", "0")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    print(f"| Backend | {' | '.join(f'{rows} rows, ms' for rows in ROWS)} |\n|---|{'--:|' * len(ROWS)}")
    for backend, split in ROUTES:
        os.environ["NPU_PREFILL_SPLIT"] = split
        with Engine.load(model, backend=backend) as engine:
            times = [min(pass_ms(engine.batcher.forward, rows) for _ in range(2)) for rows in ROWS]
        name = f"`{backend}`" + (f", `NPU_PREFILL_SPLIT={split}`" if split else "")
        print(f"| {name} | {' | '.join(f'{ms:,.0f}' for ms in times)} |", flush=True)


if __name__ == "__main__":
    main()
