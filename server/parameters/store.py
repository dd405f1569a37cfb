"""The server's parameters by name, and the memory that they take."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterable, Sequence

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import Conflict, InvalidArgument, NotFound, quoted
from lossd.protos.shards import WHOLE, Shard
from lossd.protos.tensors import Spec
from lossd.server.memory.budget import Budget
from lossd.server.ops.core.stages import sizes

from .commits import Commits
from .holds import Holds
from .locks import RWLock, holding
from .parameter import Name, Parameter
from .reservations import Reservation
from .storage import Storage

_LONGEST_NAME = 256


def check_name(what: str, name: str, *, may_be_empty: bool = False) -> None:
    if len(name) > _LONGEST_NAME or not (name or may_be_empty):
        raise InvalidArgument(
            f"the {what} {quoted(name)} has {len(name)} characters, but needs from 1 to {_LONGEST_NAME}."
        )


async def lock_current(
    find: Callable[[], list[Parameter]],
    locks: contextlib.ExitStack,
    *,
    exclusive: bool = False,
    snapshots: bool = False,
) -> list[Parameter]:
    """What `find` gives once their locks are held, which then join the stack.

    Shared, those are their values' alone. With `snapshots` it also waits for gets and saves, and keeps new ones out.
    """
    while True:
        found = find()
        values = [each.value_lock for each in found]
        others = [each.grad_lock for each in found if exclusive] + [each.snapshot_lock for each in found if snapshots]
        with contextlib.ExitStack() as held:
            held.enter_context(await holding(shared=values, exclusive=values + others if exclusive else others))
            if find() == found:
                locks.enter_context(held.pop_all())
                return found


def _locks_of(parameter: Parameter) -> list[RWLock]:
    return [parameter.snapshot_lock, parameter.value_lock, parameter.grad_lock]


class Store:
    """For use on the event loop only. Nothing is ever evicted.

    An epoch is a server's life from start to stop. `epochs` lists those whose work the store holds, this one last.
    """

    def __init__(self, storage: Storage, budget: Budget, shard: Shard = WHOLE) -> None:
        self.storage, self.budget, self.shard = storage, budget, shard
        self.own: dict[Name, Parameter] = {}
        self.common: dict[str, Parameter] = {}  # from the server's files, and frozen, for every run
        self.epochs = [secrets.randbits(64)]
        self.commits = Commits()
        self.holds = Holds(self.commits, takes_turns=not shard.index)
        self._lingering: set[asyncio.Task[None]] = set()

    def count(self) -> int:
        return len(self.own) + len(set(self.common.values()))

    def rows(self) -> int:
        """Any thread may ask."""
        return sum(sum(sizes(each.spec)[:1]) for each in {*list(self.own.values()), *list(self.common.values())})

    def nbytes(self) -> int:
        return self.budget.resident

    def look_up(self, name: Name) -> Parameter | None:
        return self.own.get(name) or self.common.get(name.name)

    def find(self, name: Name) -> Parameter:
        if parameter := self.look_up(name):
            return parameter
        raise NotFound(f"{name} is not on this server. It may have been deleted, or the server may have restarted.")

    def find_as_seen(self, seen: pb.ParameterName) -> Parameter:
        """One that was put or loaded since a crash is somebody's choice. One that was restored may be out of date."""
        parameter = self.find(Name.of(seen))
        if parameter.is_restored:
            self.check_not_lost(seen)
        return parameter

    def check_not_lost(self, seen: pb.ParameterName) -> None:
        if seen.epoch and seen.epoch not in self.epochs:
            raise Conflict(
                f"this job has seen a later state of {Name.of(seen)} than the server holds: the server has restarted "
                "without saving it. Load a checkpoint, or to go on without that state, put or delete the parameter."
            )

    def check_own(self, name: Name) -> None:
        if name not in self.own and name.name in self.common:
            raise InvalidArgument(f"{name} comes from a file that the server loaded, so it cannot be changed.")

    def named(self, names: Iterable[Name]) -> list[Parameter]:
        return [self.own[name] for name in names if name in self.own]

    def of_run(self, run: str) -> list[Parameter]:
        return [parameter for name, parameter in self.own.items() if name.run == run]

    async def blank(self, name: Name, whole: Spec, *, trainable: bool) -> Parameter:
        """This shard's rows as zeros, for which the caller has set memory aside. Calls find it once it is added."""
        value = await self.storage.full(self.shard.shape(shape := sizes(whole)), whole.dtype)
        return Parameter(name, value, Reservation(self.budget), self.epochs[-1], trainable=trainable, whole_shape=shape)

    def add(self, parameters: Sequence[Parameter], memory: Reservation) -> None:
        for parameter in parameters:
            parameter.memory.take(memory, parameter.needed_bytes())
            self.remove(parameter.name)
            self.own[parameter.name] = parameter

    def remove(self, name: Name) -> bool:
        """Calls that are using it keep its arrays until they end, and those count as theirs."""
        if (gone := self.own.pop(name, None)) is None:
            return False
        gone.is_gone, nbytes = True, gone.memory.nbytes
        gone.memory.shrink_to(0)
        if nbytes and any(lock.is_held() for lock in _locks_of(gone)):
            self.budget.charge_to_calls(nbytes)
            self._lingering.add(task := asyncio.create_task(self._free_when_unused(gone, nbytes)))
            task.add_done_callback(self._lingering.discard)
        return True

    async def _free_when_unused(self, parameter: Parameter, nbytes: int) -> None:
        with await holding(exclusive=_locks_of(parameter)):
            parameter.drop_arrays()
            self.budget.release(nbytes)
