"""The host's memory as an engine has it: a budget, and the buffers that count against it."""

import numpy as np

from lossd.protos.framing import LARGE_BYTES
from lossd.protos.pool import Later, Pool
from lossd.protos.tensors import Array, Slot

from .budget import Budget
from .pages import PageCache, mapped_block


class HostMemory:
    def __init__(self, limit: int, later: Later) -> None:
        self.pages = PageCache()
        self.budget = Budget(limit, pages=self.pages)
        self._pool = Pool(mapped_block, later, limit)
        self.close = self._pool.close

    def allocate(self, slot: Slot) -> Array:
        """For a call that the budget has admitted."""
        if slot.nbytes < LARGE_BYTES:
            return np.empty(slot.shape, slot.dtype)
        lent, block = self._pool.take(slot.nbytes)
        self.pages.track(block.memory, lent)
        return slot.over(lent)
