"""Assembles the part of the engine that sees only token ids."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from npu_forward.errors import ModelError
from npu_forward.log import logger
from npu_forward.packs.format.pack import Pack
from npu_forward.progress import track
from npu_forward.runtime.batching.batcher import Batcher, check_prompt
from npu_forward.runtime.batching.speculation.draft import DraftModel
from npu_forward.runtime.batching.speculation.speculator import Speculator
from npu_forward.runtime.device.npu import open_launcher
from npu_forward.runtime.importing.importer import open_pack
from npu_forward.runtime.models.decoder.attention import Chunk
from npu_forward.runtime.models.decoder.batch_check import check_batch
from npu_forward.runtime.models.decoder.forward import MAX_ROWS, ForwardPass
from npu_forward.runtime.models.whisper.config import is_speech
from npu_forward.runtime.options import LoadOptions
from npu_forward.settings import read_settings


def open_batcher(pack: Pack, options: LoadOptions) -> Batcher:
    if is_speech(pack.manifest.config):
        raise ModelError(f"{pack.manifest.source.name} is a speech model and cannot chat; use npu-transcribe")
    settings = read_settings()
    forward = ForwardPass(pack, open_launcher(pack, options, settings), options)
    return Batcher(forward, options, checks=settings.batch_check == "1", speculator=_speculator(forward, options))


def _speculator(forward: ForwardPass, options: LoadOptions) -> Speculator | None:
    if options.speculate == "off" or forward.eviction or forward.is_sparse:
        if options.draft:
            logger().warning(
                "the draft model is not used: speculation is off, as it is with eviction or sparse prefill"
            )
        return None
    return Speculator(DraftModel(open_pack(options.draft), forward, options) if options.draft else None)


def prompt_logits(batcher: Batcher, ids: Sequence[int]) -> Iterator[NDArray[np.float32]]:
    """The logits of every position, a pass at a time. Each array is overwritten by the next pass."""
    forward = batcher.forward
    forward.require_causal("the logits of a whole prompt")
    check_prompt(ids, forward.vocabulary, forward.context)
    cache = forward.new_cache()
    batcher.make_room(cache.pages_needed(len(ids)))
    try:
        for start in track(range(0, len(ids), MAX_ROWS), "reading the prompt"):
            tokens = ids[start : start + MAX_ROWS]
            chunk = Chunk(tokens, cache, len(tokens))
            if batcher.checks and (mismatch := check_batch(forward, [chunk])[0]):
                raise mismatch
            yield forward.run([chunk])
    finally:
        cache.release()
