"""Edits that set all values, some rows, or the optimizer state."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument
from lossd.protos.indices import check_distinct
from lossd.protos.tensors import FLOATS, Array, Spec
from lossd.server.kernels import DeviceArray
from lossd.server.ops.core.stages import byte_count, sizes
from lossd.server.parameters.parameter import Parameter
from lossd.server.parameters.reservations import Reservation
from lossd.server.parameters.revisions import NO_STATE
from lossd.server.parameters.rows import check_ids, row_shape
from lossd.server.parameters.storage import CHUNK_BYTES, rows_within
from lossd.server.parameters.store import Store
from lossd.server.parameters.training.optimizers import check_state_names, checked_algorithm, state_shape
from lossd.server.parameters.waiting import on_thread

from .edits import Edit

VALUE, IDS, ROWS = "value", "ids", "values"  # the names of tensors

_MOST_STAGED = 0.75  # of the memory that parameters leave, so that calls still fit meanwhile


def is_state(part: int) -> bool:
    """Whether a request's part is the optimizer state, and not the values."""
    if part not in messages.Part.values():
        raise InvalidArgument(f"part is {part}, which stands for nothing.")
    return part == messages.PART_OPTIMIZER_STATE


class Content(abc.ABC):
    """Where an edit's tensors come from."""

    id: bytes
    specs: Mapping[str, Spec]
    whole_specs: Mapping[str, Spec] = {}  # if a shard knows them, beside those of its own rows
    revision: int | None = None
    distribution: Mapping[str, Any] | None = None  # of the values
    algorithm, steps = "", 0  # of the optimizer state
    initial_state: float | None = None

    @abc.abstractmethod
    async def fill(self, name: str, array: DeviceArray) -> None:
        """Called for each tensor in the order of `specs`."""

    async def finish(self) -> None:
        """Called after the last `fill`, unless `secure` was."""

    async def secure(self) -> None:
        """Meet now whatever could make `fill` fail, since that will overwrite the parameter."""

    def label(self, name: str) -> str:
        """What messages call a tensor."""
        return name


class _FromContent(Edit):
    """The new arrays are made beside the old ones if they fit. Otherwise their content is secured first."""

    def __init__(self, store: Store, parameter: Parameter, content: Content) -> None:
        super().__init__(store, parameter)
        self.content, self.id = content, content.id
        self.staged: dict[str, DeviceArray] | None = None

    def revision(self) -> int | None:
        return self.content.revision

    def shape_for(self, name: str) -> tuple[int, ...]:
        """The parameter's, as `check` compares it with that tensor."""
        return self.parameter.whole_shape if name in self.content.whole_specs else sizes(self.parameter.spec)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        given, dtype = self.content.whole_specs.get(name, self.content.specs[name]), self.parameter.spec.dtype
        if given.shape != shape:
            raise InvalidArgument(
                f"{self.content.label(name)} has shape {given.shape}, but {self.parameter.name} needs {shape}."
            )
        if given.dtype != dtype and not {given.dtype, dtype} <= FLOATS:
            raise InvalidArgument(f"{self.content.label(name)} is {given.dtype}, but {self.parameter.name} is {dtype}.")

    def bytes_for(self, names: list[str]) -> int:
        return sum(byte_count(Spec(self.content.specs[name].shape, self.parameter.spec.dtype)) for name in names)

    def fits_beside(self, names: list[str]) -> bool:
        return self.bytes_for(names) <= _MOST_STAGED * self.store.budget.room

    async def stage(self, names: list[str], memory: Reservation) -> None:
        if not self.fits_beside(names):
            await self.content.secure()
            return
        memory.grow_to(memory.nbytes + self.bytes_for(names), f"the write to {self.parameter.name}")
        self.staged = {name: await self.made(name) for name in names}
        await self.content.finish()

    async def made(self, name: str, shape: tuple[int, ...] | None = None) -> DeviceArray:
        shape = sizes(self.content.specs[name]) if shape is None else shape
        await self.content.fill(name, array := await self.store.storage.full(shape, self.parameter.spec.dtype))
        return array


class SetValues(_FromContent):
    async def prepare(self, memory: Reservation) -> None:
        self.check(VALUE, self.shape_for(VALUE))
        await self.stage([VALUE], memory)

    async def apply(self, memory: Reservation) -> None:
        if self.staged is None:
            with self.overwriting():
                await self.content.fill(VALUE, self.parameter.value)
        else:
            self.parameter.value = self.staged[VALUE]
        self.parameter.distribution = self.content.distribution


class SetState(_FromContent):
    changes_values = False

    def __init__(self, store: Store, parameter: Parameter, content: Content) -> None:
        super().__init__(store, parameter, content)
        self._names, self._algorithm = list(content.specs), ""

    def revision(self) -> int | None:
        return self.content.revision if self.content.steps or self._names else NO_STATE

    async def prepare(self, memory: Reservation) -> None:
        if self.revision() != NO_STATE:
            if self.parameter.spec.dtype not in FLOATS:
                raise InvalidArgument(f"{self.parameter.name} is {self.parameter.spec.dtype}, so it has no optimizer.")
            self._algorithm = checked_algorithm(self.content.algorithm)
            check_state_names(self._algorithm, self._names)
        for name in self._names:
            self.check(name, state_shape(self._algorithm, self.shape_for(name)))
        if not self.fits_beside(self._names):
            self.reserve(memory)
        await self.stage(self._names, memory)

    def reserve(self, memory: Reservation) -> None:
        memory.grow_to(self._needed_bytes() - self.parameter.memory.nbytes, "the optimizer's state")

    async def apply(self, memory: Reservation) -> None:
        parameter, needed = self.parameter, self._needed_bytes()
        if parameter.state:  # or else it keeps what was reserved for its first step
            parameter.memory.shrink_to(needed)
        if not parameter.is_gone:
            parameter.memory.take(memory, max(0, needed - parameter.memory.nbytes))
        if self.staged is None:
            with self.overwriting():
                parameter.state = {}
                self.staged = {name: await self.made(name) for name in self._names}
        parameter.state, parameter.algorithm, parameter.steps = self.staged, self._algorithm, self.content.steps
        parameter.state_floor = 0.0
        if self.content.initial_state is not None:
            parameter.initial_state = self.content.initial_state

    def _needed_bytes(self) -> int:
        return self.parameter.needed_bytes(()) + self.bytes_for(self._names)


class RowContent(Content):
    """Its `fill` goes on where the last one ended."""

    @abc.abstractmethod
    async def ids(self) -> Array:
        """Called first."""


class SetRows(_FromContent):
    content: RowContent
    changes_every_row = False

    async def prepare(self, memory: Reservation) -> None:
        parameter, ids = self.parameter, self.content.specs[IDS]
        if ids.dtype != np.int64:
            raise InvalidArgument(f"{IDS} is {ids.dtype}, but must be int64.")
        self.check(ROWS, (*sizes(ids), *row_shape(parameter)))
        memory.grow_to(3 * byte_count(ids), f"the write to {parameter.name}")  # with the scratch of their check
        self._ids = await self.content.ids()
        await on_thread(check_ids, IDS, self._ids, parameter)
        await on_thread(check_distinct, IDS, self._ids)
        await self.stage([ROWS], memory)

    async def apply(self, memory: Reservation) -> None:
        storage, value, ids = self.store.storage, self.parameter.value, self._ids.reshape(-1)
        await self.parameter.before_change(ids)
        with self.overwriting():
            if self.staged is not None:
                await storage.scatter(value, ids, self.staged[ROWS])
                return
            step = rows_within(CHUNK_BYTES, value)
            for start in range(0, len(ids), step):
                some = ids[start : start + step]
                await storage.scatter(value, some, await self.made(ROWS, (len(some), *value.shape[1:])))
