"""Get: a parameter's values, some of its rows, or its optimizer state, as they are between two steps."""

import contextlib
from collections.abc import AsyncIterator, Iterable

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument
from lossd.protos.tensors import Array, Slot, Spec, decode_spec, decode_tensor, encode_specs
from lossd.server.kernels import DeviceArray

from .editing.parts import VALUE, is_state
from .rows import check_ids, row_shape
from .storage import CHUNK_BYTES, Storage, chunks, rows_within
from .store import Store, lock_current
from .waiting import on_thread


@contextlib.asynccontextmanager
async def get(
    store: Store, request: messages.GetRequest
) -> AsyncIterator[tuple[messages.GetResponse, AsyncIterator[Array]]]:
    """The first message, and the elements of its tensors in chunks."""
    with contextlib.ExitStack() as locks:
        (parameter,) = await lock_current(lambda: [store.find_as_seen(request.parameter)], locks)
        arrays = dict(parameter.state) if is_state(request.part) else {VALUE: parameter.value}
        if request.HasField("rows"):
            ids = _ids(request)
            specs = {VALUE: Spec((*ids.shape, *row_shape(parameter)), parameter.spec.dtype)}
            await on_thread(check_ids, "rows", ids, parameter)
            elements = _rows(store.storage, parameter.value, ids.reshape(-1))
        else:
            specs = {name: Spec(array.shape, array.dtype) for name, array in arrays.items()}
            elements = _whole(store.storage, arrays.values())
        yield messages.GetResponse(info=parameter.describe(), tensors=encode_specs(specs)), elements


def _ids(request: messages.GetRequest) -> Array:
    spec = decode_spec(pb.TensorSpec(name="rows", dtype=request.rows.dtype, shape=request.rows.shape))
    if spec.dtype != np.int64 or is_state(request.part):
        raise InvalidArgument("rows must be int64, and can be read only of a parameter's values.")
    return decode_tensor(request.rows, Slot.of("rows", spec))


async def _whole(storage: Storage, arrays: Iterable[DeviceArray]) -> AsyncIterator[Array]:
    for array in arrays:
        for part in chunks(array):
            yield await storage.read(array, part)


async def _rows(storage: Storage, array: DeviceArray, ids: Array) -> AsyncIterator[Array]:
    step = rows_within(CHUNK_BYTES, array)
    for start in range(0, len(ids) if array.size else 0, step):
        yield (await storage.gather(array, ids[start : start + step])).reshape(-1)
