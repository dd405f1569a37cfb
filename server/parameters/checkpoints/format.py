"""The checkpoint format, which `docs/parameters.md` describes. Nothing here needs a server."""

import abc
import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.shards import Shard
from lossd.protos.tensors import Array, Slot, Spec
from lossd.server.ops.core.stages import sizes
from lossd.server.parameters.revisions import NO_STATE
from lossd.server.parameters.training.optimizers import state_shape

from .tensor_files import METADATA, AtomicFile, TensorFile, header_for, in_file_order, reading

_log = logging.getLogger(__name__)

VERSION = 2
BLOCK_BYTES = 2 * 1024**2  # that have one checksum

_PREFIX = "lossd."
_VERSION, _PARAMETERS, _ORIGIN = "lossd.version", "lossd.parameters", "lossd.origin"
_CHECKSUMS, _HEADER_CHECKSUM = "lossd.checksums", "lossd.header_checksum"
_BLANK = "0" * 16  # a checksum's digits, before they are known


class Entry(NamedTuple):
    """A parameter in a file. Version 1 has the fields up to `steps`."""

    run: str
    name: str
    value: str  # a tensor's key
    state: Mapping[str, str] = {}
    trainable: bool = False
    algorithm: str = ""
    steps: int = 0
    epoch: int = 0
    lineage: int = 0
    distribution: Mapping[str, Any] | None = None
    whole_shape: Sequence[int] | None = None  # in a shard's part
    revisions: Sequence[int] | None = None  # of its values and of its optimizer state
    initial_state: float = 0.0
    last_writes: Sequence[str] | None = None  # their ids in hex, in a shard's part

    def tensors(self) -> list[str]:
        return [self.value, *self.state.values()]

    def frozen(self) -> "Entry":
        """Its values alone."""
        revisions = self.revisions and (self.revisions[0], NO_STATE)
        return self._replace(state={}, trainable=False, algorithm="", steps=0, revisions=revisions)


def tensors_of(entries: Iterable[Entry]) -> list[str]:
    return [key for entry in entries for key in entry.tensors()]


class Origin(NamedTuple):
    """The save that a file comes from."""

    run: str | None = None  # None for a named server's own file, and in version 1
    name: str | None = None
    id: str = ""
    part: int = 0
    parts: int = 1
    epochs: Sequence[int] = ()
    for_state_dict: bool = False  # whether its name follows from its contents


def _block_starts(spec: Spec) -> range:
    return range(0, Slot.of("", spec).nbytes, BLOCK_BYTES)


def _with_checksum(header: bytes, old: str, new: str) -> bytes:
    field = f'"{_HEADER_CHECKSUM}": "%s"'
    return header.replace((field % old).encode(), (field % new).encode(), 1)


class Writer:
    """Takes the blocks of each tensor of `specs`, in order."""

    def __init__(self, file: IO[bytes], origin: Origin, entries: Sequence[Entry], specs: Mapping[str, Spec]) -> None:
        self._file, self.specs = file, in_file_order(specs)
        self._metadata = {
            _VERSION: str(VERSION),
            _HEADER_CHECKSUM: _BLANK,
            _ORIGIN: json.dumps(origin._asdict()),
            _PARAMETERS: json.dumps([entry._asdict() for entry in entries]),
        }
        self._checksums: dict[str, list[str]] = {key: [] for key in self.specs}
        file.seek(len(self._header({key: [_BLANK] * len(_block_starts(spec)) for key, spec in self.specs.items()})))

    def write(self, key: str, block: Array) -> None:
        self._checksums[key].append(xxh3_64_hexdigest(block.data))
        self._file.write(block.data)

    def finish(self) -> None:
        header = self._header(self._checksums)
        self._file.seek(0)
        self._file.write(_with_checksum(header, _BLANK, xxh3_64_hexdigest(header)))

    def _header(self, checksums: Mapping[str, list[str]]) -> bytes:
        listed = json.dumps({key: "".join(each) for key, each in checksums.items()})
        return header_for(self.specs, self._metadata | {_CHECKSUMS: listed})


class Reader(abc.ABC):
    """What one shard holds of a checkpoint: `specs` are those of its rows. Its StorageErrors name `label`."""

    label: str
    origin: Origin
    version: int
    entries: list[Entry]
    specs: Mapping[str, Spec]
    whole_specs: Mapping[str, Spec]
    most_threads = 4  # that read side by side

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def read_block(self, key: str, index: int, block: Array) -> None:
        """Fill an array of bytes, which has the block's size."""

    @abc.abstractmethod
    def revisions(self, entry: Entry) -> tuple[int, int]:
        """Of its values and of its optimizer state."""

    def blocks(self, key: str, share: slice = slice(None)) -> Iterator[Array]:
        """A tensor's bytes, or a share of its blocks. Each overwrites the last."""
        starts, buffer = _block_starts(self.specs[key]), np.empty(BLOCK_BYTES, np.uint8)
        for index in range(len(starts))[share]:
            self.read_block(key, index, block := buffer[: starts.stop - starts[index]])
            yield block

    def blocks_of(self, entries: Sequence[Entry]) -> Iterator[Array]:
        return (block for key in tensors_of(entries) for block in self.blocks(key))


class FileReader(Reader):
    """Making one checks the header. Another program's file has a frozen parameter for each tensor, and version 0."""

    def __init__(self, path: Path, label: str) -> None:
        self.label, self.origin, self.version = label, Origin(), 0
        self._checksums: dict[str, str] | None = None
        with reading(label), contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(contextlib.closing(TensorFile(path)))
            self.specs = self._file.specs
            is_ours = any(key.startswith(_PREFIX) for key in self._file.metadata)
            self.entries = self._read_metadata(self._file.metadata) if is_ours else self._list_tensors()
            self.shard = Shard.parse(f"{self.origin.part}/{self.origin.parts}")
            self.whole_specs = {key: spec for entry in self.entries for key, spec in self._whole_specs(entry).items()}
            on_failure.pop_all()

    def close(self) -> None:
        self._file.close()

    def read_block(self, key: str, index: int, block: Array) -> None:
        with reading(self.label):
            self._file.read_into(key, index * BLOCK_BYTES, block)
            digits = slice(index * len(_BLANK), (index + 1) * len(_BLANK))
            if self._checksums is not None and xxh3_64_hexdigest(block.data) != self._checksums[key][digits]:
                raise ValueError(f"the tensor {quoted(key)} is damaged: block {index} does not match its checksum")

    def revisions(self, entry: Entry) -> tuple[int, int]:
        """A file that records none has some of its own."""
        if entry.revisions is not None:
            return entry.revisions[0], entry.revisions[1]
        revision = xxh3_64_intdigest(f"{self._file.identity()} {entry.value}".encode())
        return revision, revision if entry.steps or entry.state else NO_STATE

    def _whole_specs(self, entry: Entry) -> dict[str, Spec]:
        spec = self.specs[entry.value]
        shape = sizes(spec) if entry.whole_shape is None else tuple(entry.whole_shape)
        if self.shard.shape(shape) != sizes(spec):
            raise ValueError(f"it does not have shard {self.shard}'s rows of {quoted(entry.name)}")
        of_state = Spec(state_shape(entry.algorithm, shape), spec.dtype)
        return {entry.value: Spec(shape, spec.dtype)} | dict.fromkeys(entry.state.values(), of_state)

    def _read_metadata(self, metadata: Mapping[str, str]) -> list[Entry]:
        if (version := metadata.get(_VERSION)) not in ("1", "2"):
            raise ValueError(f"its format has version {quoted(version)}, and this lossd reads 1 to {VERSION}")
        self.version = int(version)
        if self.version > 1 or _HEADER_CHECKSUM in metadata:
            checksum = metadata.get(_HEADER_CHECKSUM, "")
            if xxh3_64_hexdigest(_with_checksum(self._file.header, checksum, _BLANK)) != checksum:
                raise ValueError("its header is damaged: it does not match its checksum")
            self._checksums, self.origin = json.loads(metadata[_CHECKSUMS]), Origin(**json.loads(metadata[_ORIGIN]))
        entries = [Entry(**each) for each in json.loads(metadata[_PARAMETERS])]
        for entry in entries:
            spec = self.specs[entry.value]
            of_state = Spec(state_shape(entry.algorithm, sizes(spec)), spec.dtype)
            if any(self.specs[key] != of_state for key in entry.state.values()):
                raise ValueError(f"the state of {quoted(entry.name)} does not match it")
            if entry.trainable and spec.dtype not in (np.float32, np.float64):
                raise ValueError(f"{quoted(entry.name)} is trainable, but has the type {spec.dtype}")
        return entries

    def _list_tensors(self) -> list[Entry]:
        # A quantised model's head usually keeps its type, and is of use without the other layers.
        if unknown := self._file.unknown_types:
            types = ", ".join(sorted(set(unknown.values())))
            _log.warning("leaving out %d tensors of %s, since lossd lacks the type %s", len(unknown), self.label, types)
        return [Entry("", key, key) for key in self.specs]


def export(reader: Reader, entries: Sequence[Entry], path: Path) -> None:
    """Write the values of some of its entries as a plain safetensors file, under their names."""
    keys = {entry.name: entry.value for entry in entries}
    if METADATA in keys:
        raise InvalidArgument(f"a parameter is named {METADATA!r}, which no tensor of a safetensors file can be.")
    specs = in_file_order({name: reader.specs[key] for name, key in keys.items()})
    with contextlib.closing(AtomicFile(path)) as output:
        output.file.write(header_for(specs, {"format": "pt"}))  # without which transformers refuses a file
        for name in specs:
            for block in reader.blocks(keys[name]):
                output.file.write(block.data)
        output.flush()
        output.publish()
