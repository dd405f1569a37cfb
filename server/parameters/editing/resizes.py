"""Resize: an edit that adds or drops rows at the end, with no room for a second copy."""

import asyncio
import contextlib
import math
from typing import Any

import numpy as np

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import LossdError
from lossd.protos.shards import resize_id
from lossd.protos.tensors import Spec, check_limits
from lossd.server.kernels import DeviceArray
from lossd.server.memory.budget import Budget
from lossd.server.memory.pages import remap
from lossd.server.ops.core.stages import sizes
from lossd.server.parameters.distributions import draw
from lossd.server.parameters.gradient import Gradient
from lossd.server.parameters.parameter import Parameter
from lossd.server.parameters.reservations import OBJECT_BYTES, Reservation
from lossd.server.parameters.rows import row_shape
from lossd.server.parameters.storage import chunks, set_to, sweep
from lossd.server.parameters.store import Store
from lossd.server.parameters.waiting import on_thread

from .edits import Edit, Editor

_PAUSES = 0.01, 0.1, 1.0, 5.0  # in seconds


async def resize(store: Store, editor: Editor, host_budget: Budget, request: messages.ResizeRequest) -> Parameter:
    parameter = await editor.find(request.writer)
    store.find_as_seen(request.writer.parameter)
    with contextlib.ExitStack() as stack:
        await editor.make(request.writer, _Resize(store, parameter, request.rows, host_budget, stack))
    return parameter


class _Resize(Edit):
    """The host remaps an array's pages. A GPU cannot: it copies one array at a time, through the host if it must."""

    def __init__(
        self, store: Store, parameter: Parameter, rows: int, host_budget: Budget, stack: contextlib.ExitStack
    ) -> None:
        super().__init__(store, parameter)
        self.id, self._host_budget, self._stack = resize_id(rows), host_budget, stack
        self._whole_rows, self._rows = rows, store.shard.rows(rows)
        self._is_on_host, self._goes_through_host = store.storage.backend.xp is np, False

    def revision(self) -> int | None:
        return self.history.revision if self.parameter.whole_shape[:1] == (self._whole_rows,) else None

    async def prepare(self, memory: Reservation) -> None:
        self._spec = Spec((self._rows, *row_shape(self.parameter)), self.parameter.spec.dtype)
        check_limits(str(self.parameter.name), (self._whole_rows, *self._spec.shape[1:]))
        self._reserve_growth(memory)
        await self.store.storage.full((memory.nbytes,), np.dtype(np.uint8))  # which fails now, if it is to

    def reserve(self, memory: Reservation) -> None:
        self._reserve_growth(memory)
        if not self._is_on_host:
            nbytes = min(self._rows, sizes(self.parameter.spec)[0]) * self.parameter.value[:1].nbytes
            if nbytes <= self.store.budget.room:
                memory.grow_to(memory.nbytes + nbytes, f"a copy of {self.parameter.name}")
            else:
                self._host_budget.reserve(nbytes)
                self._stack.callback(self._host_budget.release, nbytes)
                self._host_budget.reclaim()
                self._goes_through_host = True

    async def apply(self, memory: Reservation) -> None:
        parameter, needed = self.parameter, self._needed_bytes()
        if parameter.gradient:
            if not parameter.is_gone:  # what it frees has been counted on
                memory.take(parameter.memory, parameter.gradient.nbytes)
            parameter.gradient = Gradient(parameter.memory)
        before, names = sizes(parameter.spec)[0], list(parameter.state)
        arrays = [parameter.value, *parameter.state.values()]
        parameter.value, parameter.state = None, {}  # so that the list alone refers to them
        with self.overwriting():
            for place in range(len(arrays)):
                await self._resize(arrays, place)
            if self._rows > before:
                await self._set_new_rows(before, *arrays)
        parameter.spec, parameter.value = self._spec, arrays[0]
        parameter.whole_shape = (self._whole_rows, *parameter.whole_shape[1:])
        parameter.state = dict(zip(names, arrays[1:], strict=True))
        if names:
            parameter.state_history.change()
        if not parameter.is_gone:
            parameter.memory.shrink_to(needed)
            parameter.memory.take(memory, needed - parameter.memory.nbytes)

    async def _set_new_rows(self, first: int, value: DeviceArray, *state: DeviceArray) -> None:
        parameter, storage = self.parameter, self.store.storage
        if parameter.distribution:
            await draw(self.store, value, parameter.distribution, first)
        if parameter.initial_state > parameter.state_floor:  # for which their zeros stand
            for array in state:
                await storage.run(sweep(storage.backend, set_to, parameter.initial_state, {"array": array[first:]}))

    def _reserve_growth(self, memory: Reservation) -> None:
        what = f"growing {self.parameter.name} to {self._whole_rows} rows"
        memory.grow_to(self._needed_bytes() - self.parameter.memory.nbytes, what)

    def _needed_bytes(self) -> int:
        """What it has for each row includes any that was set aside for its first step."""
        parameter, before = self.parameter, sizes(self.parameter.spec)[0]
        rows = [row_shape(parameter), *[each.shape[1:] for each in parameter.state.values()]]
        row_bytes = sum(map(math.prod, rows)) * parameter.spec.dtype.itemsize
        held = parameter.memory.nbytes - OBJECT_BYTES - (parameter.gradient.nbytes if parameter.gradient else 0)
        return OBJECT_BYTES + self._rows * max(row_bytes, held // max(1, before))

    async def _resize(self, arrays: list[DeviceArray], place: int) -> None:
        storage, shape, dtype = self.store.storage, (self._rows, *arrays[place].shape[1:]), arrays[place].dtype
        if self._is_on_host:
            await on_thread(remap, arrays, place, shape)
        elif self._goes_through_host:
            parts = chunks(arrays[place][: self._rows])
            kept = [await storage.read(arrays[place], part) for part in parts]
            arrays[place] = None
            arrays[place] = await self._once_there_is_room(shape, dtype)
            for part, elements in zip(parts, kept, strict=True):
                await storage.write(arrays[place], part.start, elements)
        else:
            old, arrays[place] = arrays[place][: self._rows].reshape(-1), await storage.full(shape, dtype)
            await storage.copy(arrays[place], old)

    async def _once_there_is_room(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """A compute thread may refer to the old array for a moment after its last slice."""
        for pause in _PAUSES:
            with contextlib.suppress(LossdError):
                return await self.store.storage.full(shape, dtype)
            await asyncio.sleep(pause)
        return await self.store.storage.full(shape, dtype)
