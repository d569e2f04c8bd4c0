"""Kernels that only tests need."""

from npu_forward.kernels.attention.store import put_key_value, put_query
from npu_forward.kernels.program.compiler import compiled


@compiled
def put_row(row, scratch, inputs, layer):
    """`inputs` is float32 (rows, query heads and key heads and value heads, size)."""
    shape = layer.shape
    heads = shape.kv_heads * shape.group
    start = inputs + row * (heads + 2 * shape.kv_heads) * shape.size
    for head in range(heads):
        put_query(layer, row, head, start + head * shape.size)
    for kv_head in range(shape.kv_heads):
        key = start + (heads + kv_head) * shape.size
        put_key_value(layer, row, kv_head, key, key + shape.kv_heads * shape.size, scratch)
