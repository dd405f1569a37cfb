"""The bytes of tensors that a caller sends, one tensor after the other."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import IO, Any, Self

import numpy as np

from lossd.protos.errors import InvalidArgument, TooLarge
from lossd.protos.framing import CHUNK_BYTES
from lossd.protos.tensors import Array, Slot
from lossd.server.kernels import DeviceArray

from .checkpoints.claims import Claims
from .parameter import Name
from .storage import Storage
from .waiting import on_thread


class Incoming:
    """As a context manager it closes the file that `secure` has made."""

    def __init__(self, data: AsyncIterator[bytes], tensors: Iterable[Slot]) -> None:
        self._chunks, self._rest = _checked_chunks(data, list(tensors)), memoryview(b"")
        self._file: IO[bytes] | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    async def secure(self, claims: Claims, name: Name) -> None:
        """The caller may leave at any byte, so this takes all that are left to the disk."""
        try:
            file = self._stack.enter_context(claims.scratch_file(name.run))
            async for chunk in self._chunks:
                await on_thread(file.write, chunk)
            file.seek(0)
        except OSError as error:
            raise TooLarge(
                f"the upload for {name} does not fit beside what it replaces, and cannot wait in the server's state "
                f"folder: {error.strerror or error}. Delete the old one first."
            ) from None
        self._file = file

    async def fill(self, storage: Storage, array: DeviceArray, sent: np.dtype[Any]) -> None:
        """With the next elements, which were sent in that type."""
        done = 0
        while done < array.size:
            await storage.write(array, done, elements := await self._next(array.size - done, sent))
            done += len(elements)

    async def read(self, tensor: Slot) -> Array:
        """The next one, on the host."""
        flat, done = np.empty(tensor.nbytes // tensor.dtype.itemsize, tensor.dtype), 0
        while done < len(flat):
            elements = await self._next(len(flat) - done, tensor.dtype)
            flat[done : done + len(elements)] = elements
            done += len(elements)
        return flat.reshape(tensor.shape)

    async def finish(self) -> None:
        """Raises if more bytes come."""
        await anext(self._chunks, None)

    async def _next(self, most: int, dtype: np.dtype[Any]) -> Array:
        if self._file:
            return np.frombuffer(await on_thread(self._file.read, min(most * dtype.itemsize, CHUNK_BYTES)), dtype)
        rest = self._rest or memoryview(await anext(self._chunks))
        taken, self._rest = rest[: most * dtype.itemsize], rest[most * dtype.itemsize :]
        return np.frombuffer(taken, dtype)


async def _checked_chunks(data: AsyncIterator[bytes], tensors: list[Slot]) -> AsyncIterator[bytes]:
    """Those that have bytes. Each lies within one tensor."""
    received, total = 0, sum(each.nbytes for each in tensors)
    tensor, end = Slot("", (0,), np.dtype(np.uint8), 0), 0
    async for chunk in data:
        while received == end and tensors:
            tensor = tensors.pop(0)
            end += tensor.nbytes
        if len(chunk) % tensor.dtype.itemsize or received + len(chunk) > end:
            raise InvalidArgument(
                f"a chunk has {len(chunk)} bytes, but needs whole elements of {tensor.dtype} and at most the "
                f"{end - received} that are left."
            )
        if len(chunk):
            yield chunk
        received += len(chunk)
    if received < total:
        raise InvalidArgument(f"the upload ended after {received} of {total} bytes.")
