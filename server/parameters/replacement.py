"""New parameters in the place of any with their names: all of them or none, even if old and new do not fit together."""

import abc
import contextlib
import functools
import logging
from collections.abc import Sequence

from lossd.protos.errors import StorageError
from lossd.server.telemetry.failures import as_failure

from .holds import Hold
from .parameter import Name, Parameter
from .reservations import Reservation
from .store import Store, lock_current
from .waiting import to_the_end

_log = logging.getLogger(__name__)


class Source(abc.ABC):
    """Where new parameters come from."""

    id: int  # of the call, or 0
    names: Sequence[Name]
    nbytes: int  # that they take from the budget
    label: str  # what messages call them

    @abc.abstractmethod
    async def build(self) -> list[Parameter]:
        """Make the parameters, for which memory is set aside."""

    async def secure(self) -> None:
        """Meet now whatever could make `build` fail, since the old parameters will be gone by then."""

    async def may_replace(self) -> bool:
        """Asked last, before anything changes."""
        return True


async def replace(store: Store, source: Source, hold: Hold = lambda finish: finish()) -> list[Parameter]:
    """The new parameters, or none if the source declines. The old ones serve meanwhile if both fit."""
    with contextlib.ExitStack() as locks:  # waits for a replacement in place, which holds their memory
        await lock_current(lambda: store.named(source.names), locks)
    with Reservation(store.budget) as memory:
        if source.nbytes > store.budget.room and store.named(source.names):
            _reserve_the_rest(store, source, memory)
            await source.secure()
            finish = functools.partial(_in_place, store, source, memory)
        else:
            memory.grow_to(source.nbytes, source.label)
            finish = functools.partial(_add, store, source, memory, await source.build())
        parameters: list[Parameter] = await hold(finish)
        return parameters


async def _add(store: Store, source: Source, memory: Reservation, parameters: list[Parameter]) -> list[Parameter]:
    if not await source.may_replace():
        return []
    with store.commits.committing(source.id, parameters):
        store.add(parameters, memory)
    return parameters


def _reserve_the_rest(store: Store, source: Source, memory: Reservation) -> None:
    freed = sum(each.memory.nbytes for each in store.named(source.names))
    memory.grow_to(source.nbytes - freed, f"{source.label}, beyond what it replaces,")


async def _in_place(store: Store, source: Source, memory: Reservation) -> list[Parameter]:
    """The old ones keep their names and stay locked until the new ones are whole, so calls wait for those."""
    with contextlib.ExitStack() as locks:
        old = await lock_current(lambda: store.named(source.names), locks, exclusive=True, snapshots=True)
        if not await source.may_replace():
            return []
        _reserve_the_rest(store, source, memory)
        new: list[Parameter] = []
        with store.commits.committing(source.id, new):
            for parameter in old:
                memory.take(parameter.memory, parameter.memory.nbytes)
                parameter.drop_arrays()
            await to_the_end(_build_instead(store, source, memory, old, new))
        return new


async def _build_instead(
    store: Store, source: Source, memory: Reservation, old: list[Parameter], new: list[Parameter]
) -> None:
    try:
        new += await source.build()
    except Exception as error:
        for parameter in old:
            if not parameter.is_gone:
                store.remove(parameter.name)
        message = f"{as_failure(error)} It was whole a moment ago, so the parameters had made way for it and are gone."
        _log.error("%s", message)
        raise StorageError(message) from None
    store.add(new, memory)
