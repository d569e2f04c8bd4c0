"""`NPU_BATCH_CHECK`'s comparison and its log line, for any kind of model."""

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import BatchCheckError
from npu_forward.log import logger


def compare_rows(alone: NDArray[np.uint32], batched: NDArray[np.uint32]) -> BatchCheckError | None:
    """Both are the bits of logits (rows, vocabulary). Logs the result, and returns the error to raise, if any."""
    differs = alone != batched
    differing = int(differs.any(axis=1).sum())
    line = f"[batchcheck] rows M={len(alone)} identical={len(alone) - differing} differing={differing}"
    if not differing:
        logger().info(line)
        return None
    row, index = divmod(int(differs.argmax()), alone.shape[1])
    bits = f"seq={int(alone[row, index]):#010x} bat={int(batched[row, index]):#010x}"
    logger().info(f"{line} first row={row} index={index} {bits}")
    return BatchCheckError(f"NPU_BATCH_CHECK: {differing} of {len(alone)} batched rows differ from the same rows alone")
