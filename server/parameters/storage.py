"""Arrays that stay on the device: making them, and moving their elements in and out through the scheduler."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray, Launch, Shared
from lossd.server.scheduling.scheduler import Scheduler
from lossd.server.scheduling.task import Stage

from .waiting import on_thread, to_the_end

CHUNK_BYTES = 2 * 1024**2  # that move at a time, so that no tensor is ever held twice


def _assign(backend: Backend, options: None, source: DeviceArray, target: DeviceArray) -> None:
    target[...] = source.astype(target.dtype, copy=False)


def _gather(backend: Backend, options: None, source: DeviceArray, rows: DeviceArray, target: DeviceArray) -> None:
    target[...] = source[rows]


def _scatter(backend: Backend, options: None, source: DeviceArray, rows: DeviceArray, target: DeviceArray) -> None:
    target[rows] = source


def set_to(backend: Backend, value: float, array: DeviceArray) -> None:
    """A kernel for `sweep`."""
    array[...] = value


def as_matrix(array: DeviceArray) -> DeviceArray:
    return array.reshape(array.shape[0] if array.ndim else 1, math.prod(array.shape[1:]))


def chunks(array: DeviceArray, nbytes: int = CHUNK_BYTES) -> list[slice]:
    """Of its elements, in row-major order."""
    step = nbytes // array.itemsize
    return [slice(start, min(start + step, array.size)) for start in range(0, array.size, step)]


def rows_within(nbytes: int, array: DeviceArray) -> int:
    """How many of its rows fit in so many bytes, or else 1."""
    return max(1, nbytes // max(1, math.prod(array.shape[1:]) * int(array.itemsize)))


def assignment(array: DeviceArray, start: int, source: Array) -> Launch:
    target = array.reshape(-1)[start : start + len(source)]
    return Launch(_assign, None, {"source": source}, {}, {"target": Shared(target)}, 0, joins=False)


def sweep(backend: Backend, kernel: Callable[..., None], options: Hashable, arrays: Mapping[str, DeviceArray]) -> Stage:
    """A kernel that works in place on the elements of arrays of one size."""
    flat = {name: array.reshape(-1) for name, array in arrays.items()}
    parts = chunks(first := next(iter(flat.values())), backend.slice_bytes)

    def launch(index: int) -> Launch:
        shared = {name: Shared(each[parts[index]]) for name, each in flat.items()}
        return Launch(kernel, options, {}, {}, shared, 0, joins=False)

    return Stage(len(parts), min(first.nbytes, backend.slice_bytes) * len(arrays), launch)


class Storage:
    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self.backend, self._scheduler = backend, scheduler

    async def run(self, *stages: Stage) -> None:
        await to_the_end(self._scheduler.run(iter(stages)))

    async def full(self, shape: tuple[int, ...], dtype: np.dtype[Any], value: float = 0) -> DeviceArray:
        """On the CPU, zeros take no memory until they are written to."""
        made = []

        def make(backend: Backend, options: None) -> None:
            made.append(array := backend.resident_zeros(shape, dtype))
            if value:
                array[...] = value

        await self._run_one(Launch(make, None, {}, {}, {}, 0, joins=False), math.prod(shape))
        return made.pop()

    async def upload(self, elements: Array) -> DeviceArray:
        """On the CPU, the vector itself."""
        if self.backend.xp is np:
            return elements
        array = await self.full(elements.shape, elements.dtype)
        await self.write(array, 0, elements)
        return array

    async def fill(
        self, array: DeviceArray, part: slice, dtype: np.dtype[Any], read_into: Callable[[Array], None]
    ) -> None:
        """Set some elements by a function that writes their bytes as `dtype`: on a thread, and in place if it can."""
        target = array.reshape(-1)[part]
        host = target if isinstance(target, np.ndarray) and target.dtype == dtype else np.empty(target.shape, dtype)
        await on_thread(read_into, host.view(np.uint8))
        if host is not target:
            await self.write(array, part.start, host)

    async def write(self, array: DeviceArray, start: int, elements: Array) -> None:
        await self._run_one(assignment(array, start, elements), elements.nbytes)

    async def read(self, array: DeviceArray, part: slice = slice(None)) -> Array:
        """Some elements, which on the CPU are a view."""
        source = array.reshape(-1)[part]
        if isinstance(source, np.ndarray):
            return source
        host = np.empty(source.shape, source.dtype)
        launch = Launch(_assign, None, {}, {"target": host}, {"source": Shared(source)}, 0, joins=False)
        await self._run_one(launch, host.nbytes)
        return host

    async def copy(self, array: DeviceArray, elements: DeviceArray) -> None:
        """Set its first elements to those of a vector on the device."""
        arrays = {"source": elements, "target": array.reshape(-1)[: len(elements)]}
        await self.run(sweep(self.backend, _assign, None, arrays))

    async def gather(self, array: DeviceArray, rows: Array) -> Array:
        """A copy of some rows on the host, as a matrix."""
        source = as_matrix(array)
        host = np.empty((len(rows), source.shape[1]), source.dtype)
        if host.size:
            launch = Launch(_gather, None, {"rows": rows}, {"target": host}, {"source": Shared(source)}, 0, joins=False)
            await self._run_one(launch, host.nbytes)
        return host

    async def scatter(self, array: DeviceArray, rows: Array, source: DeviceArray) -> None:
        """Set distinct rows to those of another array on the device."""
        target = as_matrix(array)
        source, step = source.reshape(len(rows), target.shape[1]), rows_within(self.backend.slice_bytes, array)
        starts = range(0, len(rows) if source.size else 0, step)

        def launch(index: int) -> Launch:
            part = slice(starts[index], starts[index] + step)
            shared = {"source": Shared(source[part]), "target": Shared(target)}
            return Launch(_scatter, None, {"rows": rows[part]}, {}, shared, 0, joins=False)

        await self.run(Stage(len(starts), source[:step].nbytes, launch))

    async def _run_one(self, launch: Launch, nbytes: int) -> None:
        await self.run(Stage(1, nbytes, lambda index: launch))
