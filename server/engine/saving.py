"""Gives a call the array for its op's `Saved` values, and keeps that for the Backward that is likely to follow.

They are found again by what they follow from, so callers name nothing, and a call that finds none computes them anew.
"""

import asyncio
import contextlib
import functools
from collections.abc import Hashable, Mapping

import numpy as np
import xxhash

from lossd.protos.errors import LossdError
from lossd.protos.tensors import Slot
from lossd.server.memory.host import HostMemory
from lossd.server.ops.core.declaration import Arrays
from lossd.server.ops.core.saved import SAVED, Saved, Saving
from lossd.server.ops.core.stages import in_parts
from lossd.server.parameters.parameter import Parameter
from lossd.server.parameters.store import Store
from lossd.server.scheduling.task import Stage

_SHARE_OF_FREE_MEMORY = 0.5  # for all saved values together
_KEPT_SECONDS = 30.0  # for a Backward that may never come


class Saver:
    """Making one reads the inputs, on any thread. Its methods are for the event loop."""

    def __init__(
        self, store: Store, op: str, saving: Saving, inputs: Arrays, residents: Mapping[str, Parameter]
    ) -> None:
        self.saved, self._store, self._saving = Saved(), store, saving
        self._reserved, self._key = 0, None
        is_trained = any(each.trainable for each in residents.values()) and saving.resident in residents
        if is_trained and (saving.may_be_left or saving.is_read_later):
            self._key = op, saving.options, *[_identity(name, inputs, residents) for name in saving.inputs]

    def provide(self, memory: HostMemory) -> list[Stage]:
        """The stages that must come before the op's."""
        budget, backend, saving = self._store.budget, self._store.storage.backend, self._saving
        nbytes = (slot := Slot.of(SAVED, saving.spec)).nbytes
        left = budget.spare.take(self._key) if self._key else None
        in_use = budget.spare.in_use
        allowed = int(_SHARE_OF_FREE_MEMORY * (budget.room - budget.in_flight + in_use)) - in_use
        is_found = left is not None and saving.may_be_left
        if not is_found and not (nbytes <= allowed and (saving.is_read_twice or (saving.is_read_later and self._key))):
            return []
        try:
            budget.reserve(nbytes)
        except LossdError:
            return []
        self._reserved = nbytes
        budget.spare.in_use += nbytes
        if is_found:
            self.saved.array, self.saved.is_filled = left, True
            return []
        del left
        budget.spare.shrink_to(allowed - nbytes)

        def allocate(_: None) -> None:
            with contextlib.suppress(MemoryError):
                on_host = backend.xp is np
                self.saved.array = memory.allocate(slot) if on_host else backend.xp.empty(slot.shape, slot.dtype)

        if backend.xp is not np:
            return [in_parts(allocate, [None], 0)]
        allocate(None)
        budget.reclaim()
        return []

    def release(self, loop: asyncio.AbstractEventLoop, *, succeeded: bool) -> None:
        budget, saved = self._store.budget, self.saved
        budget.release(self._reserved)
        budget.spare.in_use -= self._reserved
        if succeeded and saved.is_filled and self._saving.is_read_later and self._key:
            budget.spare.put(self._key, saved.array)
            loop.call_later(_KEPT_SECONDS, functools.partial(budget.spare.take, self._key))
        saved.array = None


def _identity(name: str, inputs: Arrays, residents: Mapping[str, Parameter]) -> Hashable:
    if parameter := residents.get(name):
        return parameter.incarnation, parameter.value_history.revision
    array = inputs[name]
    return array.dtype, array.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
