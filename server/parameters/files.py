"""Parameters in safetensors files: checkpoints, and other programs' weights. `docs/parameters.md` has the format."""

import asyncio
import contextlib
import json
import logging
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import numpy as np
from safetensors import SafetensorError, safe_open

from ...protos.errors import StorageError, quoted
from ...protos.tensors import BFLOAT16, Array, Spec
from ..kernels import DeviceArray
from .locks import holding
from .parameter import Name, Parameter
from .storage import Storage, chunks
from .store import Store, bytes_of

_log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")  # of the header, which follows it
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
    return _LENGTH.pack(len(text)) + text


async def save(storage: Storage, parameters: Sequence[Parameter], path: Path, unfinished: Path) -> None:
    """By way of the file `unfinished`. The library's own writer needs every tensor on the host at once."""
    try:
        with unfinished.open("xb") as file, await holding(shared=[each.value_lock for each in parameters]):
            entries = list(map(_entry, parameters))
            arrays: dict[str, DeviceArray] = {}
            for entry, parameter in zip(entries, parameters):
                arrays[entry.value] = parameter.value
                arrays |= {key: parameter.state[name] for name, key in entry.state.items()}
            arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))  # which keeps each aligned
            file.write(_header(entries, arrays))
            for array in arrays.values():
                for part in chunks(array):
                    await asyncio.to_thread(file.write, (await storage.read(array, part)).view(np.uint8).data)
        await asyncio.to_thread(_publish, unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def _publish(unfinished: Path, path: Path) -> None:
    _flush(unfinished)
    unfinished.replace(path)
    _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Reader:
    """Entering one checks the whole of a file's layout. `label` is what messages call it.

    The library does only that check: it reads through a mapping, which would hold a second copy of each tensor.
    """

    def __init__(self, path: Path, label: str) -> None:
        self._path, self._label = path, label

    def __enter__(self) -> Self:
        with self._reading(), contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(self._path.open("rb"))
            safe_open(self._path, "numpy")
            (length,) = _LENGTH.unpack(self._file.read(_LENGTH.size))
            self._tensors, self._data_start = json.loads(self._file.read(length)), _LENGTH.size + length
            self.entries = self._list(self._tensors.pop("__metadata__", None) or {})
            for entry in self.entries:
                if len({self._spec(key) for key in (entry.value, *entry.state.values())}) > 1:
                    raise ValueError(f"the state of {quoted(entry.name)} does not match it")
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def _list(self, metadata: Mapping[str, str]) -> list[Entry]:
        if (version := metadata.get(_VERSION_KEY)) == _VERSION:
            return [Entry(**each) for each in json.loads(metadata[_PARAMETERS_KEY])]
        if version is not None:
            raise ValueError(f"its format has version {quoted(version)}, and this lossd reads {_VERSION}")
        # A quantised model's head usually keeps its type, and is of use without the other layers.
        if odd := {key: tensor["dtype"] for key, tensor in self._tensors.items() if tensor["dtype"] not in _TYPES}:
            types = ", ".join(sorted(set(odd.values())))
            _log.warning("leaving out %d tensors of %s, since lossd lacks the type %s", len(odd), self._label, types)
        return [Entry("", key, key) for key in self._tensors if key not in odd]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except SafetensorError as error:
            raise StorageError(f"{self._label} cannot be read: it is no whole safetensors file ({error}).") from None
        except OSError as error:
            raise StorageError(f"{self._label} cannot be read: {error.strerror or error}.") from None
        except (ValueError, TypeError, KeyError) as error:
            raise StorageError(f"{self._label} cannot be read: {error}.") from None

    def _spec(self, key: str) -> Spec:
        return Spec(self._tensors[key]["shape"], _TYPES[self._tensors[key]["dtype"]])

    def nbytes(self) -> int:
        return sum(bytes_of(self._spec(each.value), 1 + each.trainable + len(each.state)) for each in self.entries)

    async def read(self, store: Store) -> list[Parameter]:
        """The parameters of `entries`, which the caller then adds to the store."""
        parameters = []
        with store.room(self.nbytes(), self._label):
            for entry in self.entries:
                spec = self._spec(entry.value)
                parameter = await store.blank(Name(entry.run, entry.name), spec, trainable=entry.trainable)
                parameter.algorithm, parameter.steps, value = entry.algorithm, entry.steps, parameter.value
                await self._fill(store.storage, value, entry.value)
                for name, key in entry.state.items():
                    parameter.state[name] = await store.storage.full(value.shape, value.dtype)
                    await self._fill(store.storage, parameter.state[name], key)
                parameters.append(parameter)
        return parameters

    async def _fill(self, storage: Storage, array: DeviceArray, key: str) -> None:
        for part in chunks(array):
            await storage.write(array, part.start, await asyncio.to_thread(self._elements, key, part))

    def _elements(self, key: str, part: slice) -> Array:
        dtype, (start, _) = self._spec(key).dtype, self._tensors[key]["data_offsets"]
        count = part.stop - part.start
        with self._reading():
            self._file.seek(self._data_start + start + part.start * dtype.itemsize)
            return np.frombuffer(self._file.read(count * dtype.itemsize), dtype, count)
