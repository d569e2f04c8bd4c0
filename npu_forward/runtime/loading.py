"""Assembles the part of a language model that sees only token ids."""

from contextlib import ExitStack

import psutil

from npu_forward.errors import InputError
from npu_forward.log import logger
from npu_forward.packs.format.pack import Pack
from npu_forward.runtime.batching.batcher import Batcher
from npu_forward.runtime.batching.runner import JobRunner
from npu_forward.runtime.batching.speculation.draft import DraftModel, check_draft
from npu_forward.runtime.batching.speculation.speculator import Speculator
from npu_forward.runtime.cache.budget import MemoryBudget
from npu_forward.runtime.device.device import lease_device
from npu_forward.runtime.importing.importer import open_pack
from npu_forward.runtime.models.decoder.attention import bytes_per_block
from npu_forward.runtime.models.kinds import kind_for
from npu_forward.runtime.options import MEGABYTE, LoadOptions
from npu_forward.runtime.tasks import Task
from npu_forward.runtime.text.assets import TextAssets
from npu_forward.settings import read_settings


def open_runner(pack: Pack, options: LoadOptions) -> JobRunner:
    kind = kind_for(pack, Task.GENERATE)
    speculates = options.speculate == "auto" and not options.kv_budget and options.sparse_threshold is None
    if options.draft and not speculates:
        logger().warning("the draft model is not used: speculation is off, as it is with eviction or sparse prefill")
    draft_pack = open_pack(options.draft) if options.draft and speculates else None
    draft_options = LoadOptions(backend="cpu", threads=options.threads)
    if draft_pack:
        check_draft(draft_pack, pack)

    with ExitStack() as on_failure:
        lease = lease_device(pack, options)
        on_failure.callback(lease.close)
        draft_lease = lease_device(draft_pack, draft_options) if draft_pack else None
        with lease.device.turns.take():
            pool_bytes, draft_bytes = _pool_bytes(options, lease.device.memory), 0.0
            if draft_pack:  # the two share the limit, so that each holds the same number of tokens
                ours, theirs = bytes_per_block(pack, options), bytes_per_block(draft_pack, draft_options)
                draft_bytes = pool_bytes * theirs / (ours + theirs)
            forward, draft = kind.open(pack, lease, options, pool_bytes - draft_bytes), None
            if draft_pack and draft_lease:
                open_draft = kind_for(draft_pack, Task.GENERATE).open
                draft = DraftModel(open_draft(draft_pack, draft_lease, draft_options, draft_bytes), forward)
            checks = read_settings().batch_check == "1"
            batcher = Batcher(forward, options, checks, Speculator(draft) if speculates else None)
        on_failure.pop_all()
    return JobRunner(batcher, TextAssets.of(pack))


def _pool_bytes(options: LoadOptions, budget: MemoryBudget) -> float:
    """A pool that is asked to be larger than the process's budget raises the budget."""
    if not options.kv_pool_mb:
        return budget.limit
    asked, installed = options.kv_pool_mb * MEGABYTE, psutil.virtual_memory().total
    if asked > installed:
        raise InputError(f"kv_pool_mb is more than this machine's {installed // MEGABYTE} MB of memory")
    budget.limit = max(budget.limit, int(asked))
    return asked
