"""Get: a parameter's values, some of its rows, or its optimizer state, as they are between two steps."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument
from lossd.protos.tensors import Array, Slot, Spec, decode_spec, decode_tensor, encode_specs
from lossd.server.memory.budget import Budget
from lossd.server.ops.core.stages import byte_count

from .editing.parts import VALUE, is_state
from .parameter import Parameter
from .rows import check_ids, row_shape
from .snapshots.snapshot import Snapshot, Snapshots, View
from .storage import CHUNK_BYTES, rows_within
from .store import Store, lock_current
from .waiting import on_thread

Reply = tuple[messages.GetResponse, AsyncIterator[Array]]  # the first message, and its tensors' bytes in chunks


class Reads:
    """No sparse step waits for the caller to take the chunks."""

    def __init__(self, store: Store, host_budget: Budget, snapshots: Snapshots) -> None:
        self._store, self._host_budget, self._snapshots = store, host_budget, snapshots

    @contextlib.asynccontextmanager
    async def get(self, request: messages.GetRequest) -> AsyncIterator[Reply]:
        async with contextlib.AsyncExitStack() as stack:
            yield await (self._rows if request.HasField("rows") else self._whole)(request, stack)

    async def _whole(self, request: messages.GetRequest, stack: contextlib.AsyncExitStack) -> Reply:
        snapshot = await self._snapshots.take(lambda: [self._store.find_as_seen(request.parameter)], stack)
        (parameter,) = snapshot.parameters
        arrays = parameter.state if is_state(request.part) else {VALUE: parameter.value}
        views = snapshot.views(parameter, arrays.values())
        specs = {name: view.spec for name, view in zip(arrays, views, strict=True)}
        return _first(parameter, specs), _blocks(snapshot, views)

    async def _rows(self, request: messages.GetRequest, stack: contextlib.AsyncExitStack) -> Reply:
        """They are copied at once, and count as a call's results do."""
        ids, copies = _ids(request), []
        with contextlib.ExitStack() as locks:
            (parameter,) = await lock_current(lambda: [self._store.find_as_seen(request.parameter)], locks)
            spec = Spec((*ids.shape, *row_shape(parameter)), parameter.spec.dtype)
            await on_thread(check_ids, "rows", ids, parameter)
            self._host_budget.reserve(nbytes := ids.nbytes + byte_count(spec))
            stack.callback(self._host_budget.release, nbytes)
            self._host_budget.reclaim()
            flat, step = ids.reshape(-1), rows_within(CHUNK_BYTES, parameter.value)
            for start in range(0, len(flat) if byte_count(spec) else 0, step):
                copies.append(await self._store.storage.gather(parameter.value, flat[start : start + step]))
            return _first(parameter, {VALUE: spec}), _bytes_of(copies)


def _first(parameter: Parameter, specs: Mapping[str, Spec]) -> messages.GetResponse:
    return messages.GetResponse(info=parameter.describe(), tensors=encode_specs(specs))


def _ids(request: messages.GetRequest) -> Array:
    spec = decode_spec(pb.TensorSpec(name="rows", dtype=request.rows.dtype, shape=request.rows.shape))
    if spec.dtype != np.int64 or is_state(request.part):
        raise InvalidArgument("rows must be int64, and can be read only of a parameter's values.")
    return decode_tensor(request.rows, Slot.of("rows", spec))


async def _blocks(snapshot: Snapshot, views: Iterable[View]) -> AsyncIterator[Array]:
    for view in views:
        async for block in snapshot.blocks(view):
            yield block


async def _bytes_of(arrays: Iterable[Array]) -> AsyncIterator[Array]:
    for array in arrays:
        yield array.reshape(-1).view(np.uint8)
