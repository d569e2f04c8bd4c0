"""What `auto` means as a weight type."""

import math

from npu_forward.log import logger
from npu_forward.machine import available_bytes
from npu_forward.packs.format.manifest import is_pack
from npu_forward.packs.readers.checkpoint import Checkpoint
from npu_forward.packs.readers.sources import ModelSource
from npu_forward.packs.store import Store
from npu_forward.runtime.models.kinds import kind_of
from npu_forward.weight_formats import FORMATS, WeightType

_USUAL: WeightType = "int6"
_MEMORY_SHARE = 0.8  # that a pack may take. The rest is for the KV cache and the process itself.


def stored_type(store: Store, source: ModelSource) -> WeightType | None:
    """Of a pack that the store has of this model: the usual type, or else the most accurate."""
    for weights in (_USUAL, *FORMATS):
        if is_pack(store.place_for(source, weights)):
            return weights
    return None


def type_for(checkpoint: Checkpoint) -> WeightType:
    """For a new import."""
    if only_type := kind_of(checkpoint.config).only_weight_type:
        return only_type
    wanted = _USUAL if checkpoint.quantised_bits is None else _type_that_adds_little(checkpoint.quantised_bits)
    available = available_bytes()
    candidates = [weights for weights, each in FORMATS.items() if each.bits <= FORMATS[wanted].bits]
    fitting = [weights for weights in candidates if _pack_bytes(checkpoint, weights) <= _MEMORY_SHARE * available]
    chosen = fitting[0] if fitting else candidates[-1]
    if chosen != wanted:
        logger().warning(
            f"importing as {chosen}, since a pack in {wanted} would take {_pack_bytes(checkpoint, wanted) / 1e9:.1f} GB"
            f" of the {available / 1e9:.1f} GB of memory that are available; --weights {wanted} overrides this"
        )
    return chosen


def _type_that_adds_little(file_bits: float) -> WeightType:
    """The narrowest with at least as many bits as the file. Its error is then well below the file's own."""
    wide_enough = [weights for weights, each in FORMATS.items() if each.bits >= file_bits]
    return wide_enough[-1] if wide_enough else "int8"


def _pack_bytes(checkpoint: Checkpoint, weights: WeightType) -> float:
    """An estimate, which counts every parameter as a weight of that type."""
    parameters = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    return parameters * FORMATS[weights].bits / 8
