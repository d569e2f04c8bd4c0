"""The memory that all the KV pools of a process share."""

import weakref
from typing import Protocol


class Pool(Protocol):
    @property
    def used_bytes(self) -> int: ...

    resident_bytes: int  # in use, or free but not yet given back to the system

    def give_back_free_pages(self) -> None: ...


class Tenant(Protocol):
    """What holds a pool's pages, and can be asked for them."""

    def drop_idle_blocks(self, wanted_bytes: int) -> None:
        """Forget earlier prompts, until this much is freed or there are none."""

    def advance(self) -> bool:
        """Run one pass of its sequences, which brings them nearer to freeing their pages. False if it has none."""


class MemoryBudget:
    def __init__(self, limit: int) -> None:
        self.limit = limit  # bytes
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    @property
    def free_bytes(self) -> int:
        return self.limit - sum(pool.used_bytes for pool in self.pools)

    def keep_resident_within_limit(self) -> None:
        """Call when a pool has touched new pages. Past the limit, every pool gives its free pages to the system."""
        if sum(pool.resident_bytes for pool in self.pools) > self.limit:
            for pool in self.pools:
                pool.give_back_free_pages()

    def reclaim(self, asker: Tenant, wanted_bytes: int) -> None:
        """Have the other tenants drop idle blocks until this much is free."""
        for tenant in list(self.tenants):
            if tenant is not asker and self.free_bytes < wanted_bytes:
                tenant.drop_idle_blocks(wanted_bytes - self.free_bytes)

    def wait_for_others(self, asker: Tenant) -> bool:
        """Run one pass for each other tenant, whose sequences hold the memory. Returns whether any had sequences.

        The caller runs these passes itself, because the threads that started those sequences may be paused.
        """
        have_advanced = [tenant.advance() for tenant in list(self.tenants) if tenant is not asker]
        return any(have_advanced)
