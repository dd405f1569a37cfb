"""A snapshot copies nothing at first. Before a step changes rows that it has not read, it keeps their old contents."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping

import numpy as np

from lossd.protos.errors import StorageError
from lossd.protos.tensors import Array, Spec
from lossd.server.kernels import DeviceArray
from lossd.server.memory.budget import Budget
from lossd.server.parameters.checkpoints.claims import Claims
from lossd.server.parameters.locks import holding
from lossd.server.parameters.parameter import Parameter
from lossd.server.parameters.storage import CHUNK_BYTES, Storage, chunks, rows_within
from lossd.server.parameters.waiting import on_thread
from lossd.server.telemetry.failures import as_failure

from .kept_rows import KeptRows, Run
from .spilling import Allowance, Spiller

_log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.5  # for which a step waits for the disk, before it leaves a snapshot behind


class View:
    """One array of a snapshot. Unless its `floor` is 0, elements below that are read as that."""

    def __init__(self, array: DeviceArray, floor: float) -> None:
        self.array, self.floor, self.spec = array, floor, Spec(array.shape, array.dtype)
        self.rows = array.shape[0] if array.ndim else 1
        self.kept = KeptRows(self.rows, math.prod(array.shape[1:]) * array.itemsize, CHUNK_BYTES)


class _Watcher:
    def __init__(self, keep: Callable[[Array | None], Awaitable[None]]) -> None:
        self._keep = keep

    async def before_change(self, rows: Array | None) -> None:
        await self._keep(rows)


class Snapshot:
    """Some `parameters` as they are when it is made. Their other attributes must be read before the next `await`."""

    def __init__(self, storage: Storage, allowance: Allowance, claims: Claims, parameters: list[Parameter]) -> None:
        self.parameters, self._storage = parameters, storage
        self._views: dict[Parameter, list[View]] = {}
        self._watching = contextlib.ExitStack()
        in_memory = functools.partial(_in_memory, self._views)
        self._spiller = Spiller(allowance, in_memory, lambda: claims.scratch_file(parameters[0].name.run))
        self._failure: str | None = None
        self._waited, self._in_this_step = 0.0, set[Parameter]()

    def views(self, parameter: Parameter, arrays: Iterable[DeviceArray]) -> list[View]:
        """Of those of its arrays that will be read. Called once for it, and also before the next `await`."""
        self._views[parameter] = [
            View(each, 0 if each is parameter.value else parameter.state_floor) for each in arrays
        ]
        parameter.watchers.append(watcher := _Watcher(functools.partial(self._keep, parameter)))
        self._watching.callback(parameter.watchers.remove, watcher)
        return self._views[parameter]

    async def blocks(self, view: View, nbytes: int = CHUNK_BYTES) -> AsyncIterator[Array]:
        """Its bytes, so many at a time. Each block may overwrite the last."""
        buffer = np.empty(min(nbytes, view.array.nbytes), np.uint8)
        for part in chunks(view.array, nbytes):
            # A step may run during the copy, but has kept its rows by then.
            block, start = (await self._storage.read(view.array, part)).view(np.uint8), part.start * view.array.itemsize
            if isinstance(view.array, np.ndarray):
                np.copyto(buffer[: len(block)], block)
                block = buffer[: len(block)]
            if view.kept.runs:
                await on_thread(view.kept.restore, list(view.kept.runs), start, block)
            if self._failure:
                raise StorageError(self._failure)
            if view.floor:
                np.maximum(elements := block.view(view.spec.dtype), view.floor, out=elements)
            view.kept.read_up_to(start + len(block))
            self._spiller.recount()
            yield block

    async def close(self) -> None:
        self._stop_watching()
        await self._spiller.close()

    def _stop_watching(self) -> None:
        self._watching.close()
        for views in self._views.values():
            for view in views:
                view.kept.runs = []
        self._views.clear()
        self._spiller.recount()

    async def _keep(self, parameter: Parameter, rows: Array | None) -> None:
        """It never fails the step."""
        if parameter in self._in_this_step:
            self._waited, self._in_this_step = 0.0, set()
        self._in_this_step.add(parameter)
        try:
            for view in self._views.get(parameter, ()):
                ids = view.kept.lacking(np.arange(view.rows) if rows is None else rows)
                step = rows_within(CHUNK_BYTES // 2, view.array)
                for start in range(0, len(ids), step):
                    await self._keep_rows(parameter, view, ids[start : start + step])
        except Exception as error:
            cause = "the server's disk is too slow to take them." if isinstance(error, TimeoutError) else None
            self._failure = (
                f"training changed more rows during the call than the server could keep for it, and "
                f"{cause or as_failure(error)} Pause training for the call, or give the server more memory."
            )
            _log.warning("a get or a save of %s fails: %s", parameter.name, self._failure)
            self._stop_watching()

    async def _keep_rows(self, parameter: Parameter, view: View, ids: Array) -> None:
        nbytes, began = view.kept.bytes_for(len(ids)), time.monotonic()
        async with asyncio.timeout(_PATIENCE_SECONDS - self._waited):
            await self._spiller.make_room(nbytes)
        self._waited += time.monotonic() - began
        old = await self._storage.gather(view.array, ids)
        if parameter in self._views:  # or the reader has ended meanwhile
            view.kept.add(ids, old)
            self._spiller.added(nbytes)


def _in_memory(views: Mapping[Parameter, list[View]]) -> list[Run]:
    return [run for some in views.values() for view in some for run in view.kept.in_memory()]


class Snapshots:
    def __init__(self, storage: Storage, host_budget: Budget, claims: Claims) -> None:
        self._storage, self._allowance, self._claims = storage, Allowance(host_budget), claims

    async def take(self, find: Callable[[], list[Parameter]], stack: contextlib.AsyncExitStack) -> Snapshot:
        """Of what `find` gives, between two steps. It lasts until the stack is closed."""
        while True:
            found = find()
            with contextlib.ExitStack() as held:
                held.enter_context(await holding(shared=[each.snapshot_lock for each in found]))
                with await holding(shared=[each.value_lock for each in found]):
                    if find() == found:
                        stack.enter_context(held.pop_all())
                        snapshot = Snapshot(self._storage, self._allowance, self._claims, found)
                        stack.push_async_callback(snapshot.close)
                        return snapshot
