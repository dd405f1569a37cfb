"""safetensors files, read and written a piece at a time.

The library only checks a file's layout. Its reader maps the file, which would hold a second copy of each tensor, and
its writer needs all tensors on the host at once.
"""

import contextlib
import json
import os
import secrets
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lossd.protos.errors import StorageError
from lossd.protos.tensors import BFLOAT16, Array, Slot, Spec

METADATA = "__metadata__"  # the one key that no tensor can have
UNFINISHED = ".unfinished"

_LENGTH = struct.Struct("<Q")  # of the header, which follows it
_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


@contextlib.contextmanager
def reading(label: str) -> Iterator[None]:
    """Turns whatever is wrong with a file into a StorageError that names it."""
    try:
        yield
    except SafetensorError as error:
        raise StorageError(f"{label} cannot be read: it is no whole safetensors file ({error}).") from None
    except OSError as error:
        raise StorageError(f"{label} cannot be read: {error.strerror or error}.") from None
    except (ValueError, TypeError, KeyError) as error:
        raise StorageError(f"{label} cannot be read: {error}.") from None


class TensorFile:
    """An open file, which can be read to its end even if it is deleted or replaced."""

    def __init__(self, path: Path) -> None:
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(path.open("rb"))
            safe_open(path, "numpy")
            prefix = self._file.read(_LENGTH.size)
            self.header = prefix + self._file.read(*_LENGTH.unpack(prefix))
            self._tensors = json.loads(self.header[_LENGTH.size :])
            on_failure.pop_all()
        self.metadata: dict[str, str] = self._tensors.pop(METADATA, None) or {}
        self.specs = {
            key: Spec(each["shape"], _TYPES[each["dtype"]])
            for key, each in self._tensors.items()
            if each["dtype"] in _TYPES
        }
        self.unknown_types = {key: each["dtype"] for key, each in self._tensors.items() if key not in self.specs}

    def close(self) -> None:
        self._file.close()

    def identity(self) -> tuple[int, ...]:
        """It differs for any other file, and once this one has changed."""
        facts = os.fstat(self._file.fileno())
        return facts.st_dev, facts.st_ino, facts.st_size, facts.st_ctime_ns

    def read_into(self, key: str, offset: int, buffer: Array) -> None:
        """Fill a buffer with a tensor's bytes from `offset` on. Threads may do so side by side."""
        start = len(self.header) + self._tensors[key]["data_offsets"][0] + offset
        if os.preadv(self._file.fileno(), [buffer.data], start) < buffer.nbytes:
            raise ValueError("it was cut short while it was read")


def in_file_order(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """The widest types first, which keeps each tensor aligned."""
    return dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))


def header_for(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the bytes of these tensors."""
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for key, spec in specs.items():
        start, end = end, end + Slot.of(key, spec).nbytes
        header[key] = {"dtype": _TYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


class AtomicFile:
    """Written beside `path`, whose place it takes in `publish`. Closing it before then leaves no trace."""

    def __init__(self, path: Path, writer: int = 0) -> None:
        """`writer` is the index of the shard that clears the file away if this process is killed."""
        self._path, self._unfinished = path, path.with_name(f"{secrets.token_hex(8)}.{writer}{UNFINISHED}")
        self.file = self._unfinished.open("xb")

    def flush(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        """After `flush`."""
        self._unfinished.replace(self._path)
        flush_folder(self._path.parent)

    def close(self) -> None:
        with self.file:
            self._unfinished.unlink(missing_ok=True)


def flush_folder(path: Path) -> None:
    """Make the names in a folder outlast a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
