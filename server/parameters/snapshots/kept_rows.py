"""The old contents of rows that have changed before their reader came to them: sorted runs, in memory or in a file."""

import bisect
import os
from typing import Any

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.memory.pages import mapped_zeros
from lossd.server.ops.embedding.segments import starts_of_runs

_MOST_MERGED_BYTES = 4 * 1024**2


class Run:
    """Records of an `id` and a `row`, sorted by id. `spill` moves them to a file."""

    def __init__(self, records: Array, block_bytes: int) -> None:
        self.records: Array | None = records
        self.nbytes, self.last, self.is_spilling = records.nbytes, int(records["id"][-1]), False
        self._dtype, self._block_bytes, self._row_bytes = records.dtype, block_bytes, records.dtype["row"].itemsize

    def spill(self, descriptor: int, offset: int) -> None:
        """For a thread. What stays in memory is where each block's records start."""
        assert self.records is not None
        data, starts = self.records.view(np.uint8), self.records["id"] * self._row_bytes
        done = 0
        while done < len(data):
            done += os.pwrite(descriptor, data[done:].data, offset + done)
        self._blocks, self._firsts = np.unique(starts // self._block_bytes, return_index=True)
        self._descriptor, self._offset = descriptor, offset
        self.records = None

    def between(self, first: int, stop: int) -> Array:
        """The records with ids from `first` to below `stop`. For a thread, if it has been spilled."""
        if (records := self.records) is None:
            low, high = (each * self._row_bytes // self._block_bytes for each in (first, stop - 1))
            start, end = map(self._start_of, np.searchsorted(self._blocks, [low, high + 1]))
            records = np.frombuffer(os.pread(self._descriptor, end - start, self._offset + start), self._dtype)
        ids = records["id"]
        return records[bisect.bisect_left(ids, first) : bisect.bisect_left(ids, stop)]

    def _start_of(self, place: int) -> int:
        return int(self._firsts[place]) * self._dtype.itemsize if place < len(self._firsts) else self.nbytes


class KeptRows:
    """Of one array, whose reader goes through its bytes in order, in blocks of `block_bytes`."""

    def __init__(self, rows: int, row_bytes: int, block_bytes: int) -> None:
        self.runs: list[Run] = []
        self._rows, self._row_bytes, self._block_bytes = rows, row_bytes, block_bytes
        self._record: np.dtype[Any] = np.dtype([("id", np.int64), ("row", np.uint8, (row_bytes,))])
        self._first_unread = 0
        self._is_kept: Array | None = None  # a bit for each row

    def lacking(self, ids: Array) -> Array:
        """Those of these rows that are yet to be read and are not kept, sorted and distinct."""
        ids = ids[ids >= self._first_unread].astype(np.int64, copy=False)
        if self._is_kept is not None:
            ids = ids[(self._is_kept[ids >> 3] >> (ids & 7)) & 1 == 0]
        ids.sort()
        return ids[starts_of_runs(ids)] if self._row_bytes else ids[:0]

    def bytes_for(self, rows: int) -> int:
        return rows * self._record.itemsize

    def add(self, ids: Array, rows: Array) -> None:
        """A matrix of some that were `lacking`. Small runs merge, so that a block has few to look at."""
        if self._is_kept is None:
            self._is_kept = mapped_zeros((self._rows // 8 + 1,), np.dtype(np.uint8))
        np.bitwise_or.at(self._is_kept, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
        records = np.empty(len(ids), self._record)
        records["id"], records["row"] = ids, rows.view(np.uint8)
        while self.runs and (last := self.runs[-1]).records is not None and not last.is_spilling:
            if last.nbytes > 2 * records.nbytes or last.nbytes + records.nbytes > _MOST_MERGED_BYTES:
                break
            both = np.concatenate([last.records, records])
            records = both.take(np.argsort(both["id"], kind="stable"))
            self.runs.pop()
        self.runs.append(Run(records, self._block_bytes))

    def in_memory(self) -> list[Run]:
        return [run for run in self.runs if run.records is not None]

    def restore(self, runs: list[Run], start: int, block: Array) -> None:
        """Put the old contents back in a copy of the array's bytes from `start` on. For a thread."""
        size, end = self._row_bytes, start + len(block)
        first, stop = -(-start // size), end // size  # of the rows that lie in it whole
        whole = block[first * size - start :][: max(0, stop - first) * size].reshape(-1, size)
        for run in runs:
            records = run.between(start // size, -(-end // size))
            is_whole = (first <= records["id"]) & (records["id"] < stop)
            whole[records["id"][is_whole] - first] = records["row"][is_whole]
            for place in np.flatnonzero(~is_whole):
                offset = int(records["id"][place]) * size - start
                part = records["row"][place, max(0, -offset) : len(block) - offset]
                block[max(0, offset) :][: len(part)] = part

    def read_up_to(self, end: int) -> None:
        """The reader needs no byte before this one again."""
        self._first_unread = end // self._row_bytes
        self.runs = [run for run in self.runs if run.last >= self._first_unread or run.is_spilling]
