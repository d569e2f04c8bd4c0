"""From the options to the format of the cache's sealed blocks."""

from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import CHANNELS, HeadShape
from npu_forward.kernels.attention.sealed import Format
from npu_forward.runtime.options import LoadOptions


def sealed_format(options: LoadOptions, shape: HeadShape) -> Format | None:
    """None for the 16-bit cache."""
    if options.kv == "16bit":
        return None
    group = CHANNELS if options.kv_group is None else options.kv_group
    if options.kv_group and (group % CHANNELS or shape.size % group):
        raise InputError(
            f"kv_group must be a multiple of {CHANNELS} that divides the model's head size of {shape.size},"
            " or 0 for a whole head"
        )
    symmetric = options.kv == "i8"
    by_channel = not symmetric if options.kv_keys is None else options.kv_keys == "channel"
    return Format.of(shape, bits=int(options.kv[1]), symmetric=symmetric, keys_by_channel=by_channel, group=group)
