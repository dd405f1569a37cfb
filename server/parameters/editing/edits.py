"""How any change in place takes effect: once however many ranks make it, and whole or not at all."""

import abc
import asyncio
import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator

from lossd.protos.errors import Conflict, StorageError
from lossd.protos.parameters_pb2 import Writer
from lossd.protos.tensors import Spec
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.reservations import Reservation
from lossd.server.parameters.revisions import History
from lossd.server.parameters.store import Store, lock_current
from lossd.server.parameters.waiting import to_the_end
from lossd.server.telemetry.failures import as_failure

_log = logging.getLogger(__name__)


class Edit(abc.ABC):
    """A change of one parameter. Making one checks nothing, since a slow rank's may no longer fit and is then moot."""

    id: bytes  # the same for every rank
    changes_values = True  # or else the optimizer state
    changes_every_row = True  # and so waits for gets and saves

    def __init__(self, store: Store, parameter: Parameter) -> None:
        self.store, self.parameter = store, parameter

    @property
    def history(self) -> History:
        return self.parameter.value_history if self.changes_values else self.parameter.state_history

    def revision(self) -> int | None:
        """The one that it gives, if that is known."""
        return None

    @abc.abstractmethod
    async def prepare(self, memory: Reservation) -> None:
        """Meet whatever could make `apply` fail. The parameter serves meanwhile."""

    def reserve(self, memory: Reservation) -> None:  # most have found all theirs by then
        """Called last before `apply`, with the parameter's locks held."""

    @abc.abstractmethod
    async def apply(self, memory: Reservation) -> None:
        """Make the change. Nothing else uses the parameter."""

    @contextlib.contextmanager
    def overwriting(self) -> Iterator[None]:
        """A block that cannot be undone. If it fails the parameter is lost, since it must not be read or saved."""
        try:
            yield
        except Exception as error:
            if not self.parameter.is_gone:
                self.store.remove(self.parameter.name)
            message = f"{as_failure(error)} That left {self.parameter.name} half written, so it is gone."
            _log.error("%s", message)
            raise StorageError(message) from None


class Editor:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Ranks that make the same edit take turns, so that only the first needs memory and sends all its bytes.
        self._turns: weakref.WeakValueDictionary[tuple[Name, bytes], asyncio.Lock] = weakref.WeakValueDictionary()

    async def find(self, writer: Writer) -> Parameter:
        self._store.check_own(name := Name.of(writer.parameter))
        return await _once_whole(lambda: self._store.find(name))

    async def make(self, writer: Writer, edit: Edit) -> None:
        parameter = edit.parameter
        turn = self._turns.setdefault((parameter.name, edit.id), asyncio.Lock())
        async with self._store.holds.changing(parameter.name, writer.change, writer.call) as hold, turn:
            spec = (await _once_whole(lambda: parameter)).spec
            with Reservation(self._store.budget) as memory:
                if self._is_needed(writer, edit):
                    await edit.prepare(memory)
                    await hold(functools.partial(self._finish, writer, edit, spec, memory))

    async def _finish(self, writer: Writer, edit: Edit, spec: Spec, memory: Reservation) -> None:
        parameter = edit.parameter
        with contextlib.ExitStack() as locks:
            await lock_current(lambda: [parameter], locks, exclusive=True, snapshots=edit.changes_every_row)
            if not self._is_needed(writer, edit):
                return
            if parameter.spec != spec:
                raise Conflict(f"{parameter.name} was resized during the call. Nothing was changed.")
            edit.reserve(memory)
            await to_the_end(self._commit(writer, edit, memory))

    def _is_needed(self, writer: Writer, edit: Edit) -> bool:
        if (parameter := edit.parameter).is_gone:
            raise Conflict(f"{parameter.name} was replaced or deleted during the call. Nothing was changed.")
        if edit.history.absorbs(writer, edit.id, parameter.round.number, edit.revision()):
            return False
        if edit.changes_values and parameter.has_gradient:
            raise Conflict(
                f"{parameter.name} has a gradient, which is for the values that it has now. Nothing was changed. "
                "Take the step first, or drop the gradient with zero_grad() or skip."
            )
        return True

    async def _commit(self, writer: Writer, edit: Edit, memory: Reservation) -> None:
        edited: list[Parameter] = []
        with self._store.commits.committing(writer.call, edited):
            revision = edit.revision()
            await edit.apply(memory)
            edit.history.change(revision, edit.id)
            edit.history.record(writer, edit.id, edit.parameter.round.number)
            edit.parameter.epoch = self._store.epochs[-1]
            if edit.parameter.trainable:
                edit.parameter.saved_in = set()
            edited.append(edit.parameter)


async def _once_whole(find: Callable[[], Parameter]) -> Parameter:
    """Waits for a step, an edit or a replacement that is under way."""
    with contextlib.ExitStack() as locks:
        (parameter,) = await lock_current(lambda: [find()], locks)
    return parameter
