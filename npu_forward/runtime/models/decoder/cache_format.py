"""From the options to the format of the cache's sealed blocks."""

from npu_forward.errors import InputError
from npu_forward.kernels.attention.pages import CHANNELS, HeadShape
from npu_forward.kernels.attention.sealed import SealedFormat
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.models.decoder.families.config import DecoderConfig
from npu_forward.runtime.options import LoadOptions

# For 8-bit and 4-bit codes. Up to these biases, the error is at most 1.5 times what it is without one.
_LARGEST_KEY_BIAS = {8: 8.0, 4: 3.0}


def head_shape(decoder: DecoderConfig) -> HeadShape:
    return HeadShape.of(decoder.num_attention_heads, decoder.num_key_value_heads, decoder.head_dim)


def sealed_format(options: LoadOptions, shape: HeadShape) -> SealedFormat | None:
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
    bits = 4 if options.kv == "u4" else 8
    return SealedFormat.of(shape, bits=bits, symmetric=symmetric, keys_by_channel=by_channel, group=group)


def check_keys_by_token(pack: Pack, decoder: DecoderConfig, bits: int) -> None:
    """Refuse to group keys by token if the model's key biases are large.

    A token's channels share one range. The largest bias would use it up, and leave the other channels a few steps.
    """
    if not (decoder.attention_bias or decoder.qkv_bias):
        return
    sizes = decoder.qkv_sizes
    for layer in range(decoder.num_hidden_layers):
        projection = pack.projection(f"layers.{layer}.attn_qkv", decoder.hidden_size, sum(sizes.values()))
        key_biases = projection.bias[0, sizes["q"] : sizes["q"] + sizes["k"]]
        largest = abs(key_biases).max()
        if largest > _LARGEST_KEY_BIAS[bits]:
            raise InputError(
                f"this model's keys have biases of up to {largest:.0f}, which makes kv=i8 and kv_keys=token"
                " inaccurate; use kv=u8 or kv=u4, with their keys by channel"
            )
