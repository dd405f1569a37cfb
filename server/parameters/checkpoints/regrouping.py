"""Reads a shard's rows from files that another number of shards has written."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from lossd.protos.errors import StorageError
from lossd.protos.shards import Shard
from lossd.protos.tensors import Array
from lossd.server.ops.core.stages import byte_count, sizes
from lossd.server.parameters.revisions import NO_STATE

from .format import BLOCK_BYTES, Entry, FileReader, Reader


def open_parts(path_of: Callable[[Shard], Path], count: int, shard: Shard, label: str) -> Reader:
    """What `shard` holds of a save with `count` parts. Only those that have some of its rows are opened."""
    step = math.gcd(count, shard.count)
    with contextlib.ExitStack() as on_failure:
        files: dict[int, FileReader] = {}
        for part in Shard.all(count)[shard.index % step :: step]:
            its_label = label if count == 1 else f"part {part} of {label}"
            files[part.index] = file = on_failure.enter_context(FileReader(path_of(part), its_label))
            if file.shard != part:
                raise StorageError(
                    f"{its_label} holds the rows of shard {file.shard}. `lossd checkpoints export` joins the parts."
                )
            if _contents(file) != _contents(first := next(iter(files.values()))):
                raise StorageError(f"{its_label} is not from the same save as {first.label}.")
        on_failure.pop_all()
    return files[shard.index] if count == shard.count else _Regrouped(files, shard, label)


def open_file(path: Path, shard: Shard) -> Reader:
    """What `shard` holds of one file with whole tensors."""
    return open_parts(lambda _: path, 1, shard, str(path))


def _contents(file: FileReader) -> object:
    entries = [(each.run, each.name, each.algorithm, each.steps, each.state) for each in file.entries]
    return file.origin.id, entries, file.whole_specs


class _Cursor:
    """Reads any bytes of a file, and keeps the last block that it has checked."""

    def __init__(self, file: FileReader) -> None:
        self._file, self._block = file, np.empty(BLOCK_BYTES, np.uint8)
        self._held: tuple[str, int] | None = None

    def read(self, key: str, start: int, target: Array) -> None:
        while len(target):
            index, skipped = divmod(start, BLOCK_BYTES)
            if self._held != (key, index):
                self._held, left = None, byte_count(self._file.specs[key]) - index * BLOCK_BYTES
                self._file.read_block(key, index, self._block[:left])
                self._held = key, index
            size = min(len(target), BLOCK_BYTES - skipped)
            target[:size] = self._block[skipped : skipped + size]
            start, target = start + size, target[size:]


class _Regrouped(Reader):
    """Asked for its blocks in order, it reads each block of its files once at most, and holds one of each file."""

    most_threads = 1

    def __init__(self, files: dict[int, FileReader], shard: Shard, label: str) -> None:
        first = next(iter(files.values()))
        self.label, self.origin, self.version, self.entries = label, first.origin, first.version, first.entries
        self.whole_specs, self.specs = first.whole_specs, {k: shard.spec(v) for k, v in first.whole_specs.items()}
        self._files, self._shard, self._count = files, shard, first.shard.count
        self._entries = [(file, {each.value: each for each in file.entries}) for file in files.values()]
        self._cursors = {index: _Cursor(file) for index, file in files.items()}
        self._span = np.empty(BLOCK_BYTES, np.uint8)

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def revisions(self, entry: Entry) -> tuple[int, int]:
        values, states = zip(*[file.revisions(entries[entry.value]) for file, entries in self._entries], strict=True)
        of_values, of_state = (xxh3_64_intdigest(f"{self._shard} {each}".encode()) for each in (values, states))
        return of_values, of_state if entry.steps or entry.state else NO_STATE

    def read_block(self, key: str, index: int, block: Array) -> None:
        spec = self.specs[key]
        start, width = index * BLOCK_BYTES, math.prod(sizes(spec)[1:]) * spec.dtype.itemsize
        while len(block):
            row, column = divmod(start, width)
            if column or len(block) < width:  # a row that lies across the block's edge
                size, (cursor, its_row) = min(len(block), width - column), self._find(row)
                cursor.read(key, its_row * width + column, block[:size])
            else:
                size = len(block) - len(block) % width
                self._read_rows(key, row, block[:size].view(f"V{width}"))
            start, block = start + size, block[size:]

    def _find(self, local_id: int) -> tuple[_Cursor, int]:
        its_row, part = divmod(self._shard.whole_ids(local_id), self._count)
        return self._cursors[part], its_row

    def _read_rows(self, key: str, first: int, rows: Array) -> None:
        """The files take turns, and each gives every `stride`th row of its own."""
        turns, width = len(self._files), rows.itemsize
        stride = self._shard.count * turns // self._count
        most = max(1, BLOCK_BYTES // (stride * width))
        for turn in range(min(turns, len(rows))):
            (cursor, its_row), from_file = self._find(first + turn), rows[turn::turns]
            for begin in range(0, len(from_file), most):
                some = from_file[begin : begin + most]
                span = self._span[: ((len(some) - 1) * stride + 1) * width]
                cursor.read(key, (its_row + begin * stride) * width, span)
                some[...] = span.view(rows.dtype)[::stride]
