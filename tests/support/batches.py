"""Requests on the engine's token interface."""

from npu_forward.runtime.jobs import Job
from npu_forward.runtime.options import GenerationOptions


def request(prompt, max_tokens=8, seed=None, **more):
    options = GenerationOptions(max_tokens=max_tokens, temperature=0 if seed is None else 1, seed=seed)
    return Job(prompt, options, logprobs=1, **more)


def run(batcher, *requests):
    sequences = [batcher.add(each) for each in requests]
    while batcher.is_busy:
        batcher.step()
    return sequences


def result(sequence):
    if sequence.error:
        raise sequence.error
    return list(sequence.unread), sequence.prompt_logprobs, sequence.finish_reason


def megabytes(batcher, tokens):
    """A pool that holds one sequence of this length."""
    return batcher.forward.new_cache().pages_needed(tokens) * batcher.forward.pool.page_bytes / 2**20


def pages_in_use(forward):
    return sum(pool.used for pool in (forward.pool, forward.store.open_pool) if pool)
