"""Parameters in safetensors files: checkpoints, and other programs' weights. `docs/parameters.md` has the format."""

import asyncio
import contextlib
import json
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from safetensors import SafetensorError, safe_open

from ...protos.errors import StorageError, quoted
from ...protos.tensors import BFLOAT16, Spec
from ..kernels import DeviceArray
from .parameter import Name, Parameter
from .storage import CHUNK_BYTES, Storage, chunks
from .store import Store, bytes_of
from .turns import holding

_VERSION = "1"
_VERSION_KEY, _PARAMETERS_KEY = "lossd.version", "lossd.parameters"
_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class Entry(NamedTuple):
    """A parameter in a file."""

    run: str
    name: str
    value: str  # a tensor's key
    state: Mapping[str, str] = {}
    trainable: bool = False
    algorithm: str = ""
    steps: int = 0


def _entry(parameter: Parameter) -> Entry:
    key = "/".join(quote(part, safe="") for part in parameter.name)
    state = {name: f"{key}/{name}" for name in parameter.state}
    return Entry(*parameter.name, key, state, parameter.gradient is not None, parameter.algorithm, parameter.steps)


def _header(entries: Sequence[Entry], arrays: Mapping[str, DeviceArray]) -> bytes:
    listed = json.dumps([entry._asdict() for entry in entries])
    header: dict[str, Any] = {"__metadata__": {_VERSION_KEY: _VERSION, _PARAMETERS_KEY: listed}}
    end = 0
    for key, array in arrays.items():
        start, end = end, end + array.nbytes
        header[key] = {"dtype": _TYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


async def save(storage: Storage, parameters: Sequence[Parameter], path: Path, unfinished: Path) -> None:
    """By way of the file `unfinished`. The library's own writer needs every tensor on the host at once."""
    try:
        with unfinished.open("xb") as file, await holding(shared=[each.weights for each in parameters]):
            entries = list(map(_entry, parameters))
            arrays: dict[str, DeviceArray] = {}
            for entry, parameter in zip(entries, parameters):
                arrays |= {entry.value: parameter.value} | {
                    key: parameter.state[name] for name, key in entry.state.items()
                }
            arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))  # which keeps each aligned
            file.write(_header(entries, arrays))
            for array in arrays.values():
                for part in chunks(array):
                    await asyncio.to_thread(file.write, (await storage.read(array, part)).view(np.uint8).data)
        await asyncio.to_thread(_flush, unfinished)
        unfinished.replace(path)
        await asyncio.to_thread(_flush, path.parent)
    finally:
        unfinished.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Reader:
    """Making one checks the whole of a file's layout. `label` is what messages call it."""

    def __init__(self, path: Path, label: str) -> None:
        self._label = label
        with self._reading():
            self._file: Any = safe_open(path, "numpy")
            metadata = self._file.metadata() or {}
            if _VERSION_KEY not in metadata:
                self.entries = [Entry("", key, key) for key in self._file.keys()]  # noqa: SIM118
            elif metadata[_VERSION_KEY] == _VERSION:
                self.entries = [Entry(**each) for each in json.loads(metadata[_PARAMETERS_KEY])]
            else:
                raise ValueError(
                    f"its format has version {quoted(metadata[_VERSION_KEY])}, and this lossd reads {_VERSION}"
                )
            for entry in self.entries:
                if any(self._spec(key) != self._spec(entry.value) for key in (entry.value, *entry.state.values())):
                    raise ValueError(f"the state of {quoted(entry.name)} does not match it")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError, ValueError, TypeError, KeyError) as error:
            raise StorageError(f"{self._label} cannot be read: {error}.") from None

    def _spec(self, key: str) -> Spec:
        tensor = self._file.get_slice(key)
        if tensor.get_dtype() not in _TYPES:
            raise ValueError(f"{quoted(key)} has the type {tensor.get_dtype()}, which lossd lacks")
        return Spec(tensor.get_shape(), _TYPES[tensor.get_dtype()])

    def nbytes(self) -> int:
        return sum(bytes_of(self._spec(each.value), 1 + each.trainable + len(each.state)) for each in self.entries)

    async def read(self, store: Store) -> list[Parameter]:
        """The parameters of `entries`, which the caller then adds to the store."""
        parameters = []
        with store.room(self.nbytes(), self._label):
            for entry in self.entries:
                parameter = await store.blank(
                    Name(entry.run, entry.name), self._spec(entry.value), trainable=entry.trainable
                )
                parameter.algorithm, parameter.steps, value = entry.algorithm, entry.steps, parameter.value
                await self._fill(store.storage, value, entry.value)
                for name, key in entry.state.items():
                    parameter.state[name] = await store.storage.full(value.shape, value.dtype)
                    await self._fill(store.storage, parameter.state[name], key)
                parameters.append(parameter)
        return parameters

    async def _fill(self, storage: Storage, array: DeviceArray, key: str) -> None:
        height, width = len(array) if array.ndim else 1, math.prod(array.shape[1:])
        step = max(1, CHUNK_BYTES // max(1, width * array.itemsize))
        for start in range(0, height if array.size else 0, step):
            rows = await asyncio.to_thread(self._rows, key, slice(start, min(height, start + step)))
            await storage.write(array, start * width, rows.reshape(-1))

    def _rows(self, key: str, rows: slice) -> Any:
        with self._reading():
            tensor = self._file.get_slice(key)
            return tensor[rows] if tensor.get_shape() else self._file.get_tensor(key)
