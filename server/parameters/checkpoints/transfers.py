"""Moves parameters between the device and a checkpoint's file, a block at a time."""

import asyncio
import contextlib
import functools
import operator
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from urllib.parse import quote

from lossd.protos.saves import name_by_contents
from lossd.protos.shards import Shard
from lossd.server.kernels import DeviceArray
from lossd.server.ops.core.stages import byte_count, sizes
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.reservations import bytes_of
from lossd.server.parameters.snapshots.snapshot import Snapshot
from lossd.server.parameters.storage import Storage, chunks
from lossd.server.parameters.store import Store
from lossd.server.parameters.waiting import on_thread

from .format import BLOCK_BYTES, Entry, Origin, Reader, Writer
from .tensor_files import AtomicFile


def _entry(parameter: Parameter, shard: Shard) -> Entry:
    key = "/".join(quote(part, safe="") for part in parameter.name)
    return Entry(
        *parameter.name,
        value=key,
        state={name: f"{key}/{name}" for name in parameter.state},
        trainable=parameter.trainable,
        algorithm=parameter.algorithm,
        steps=parameter.steps,
        epoch=parameter.epoch,
        lineage=parameter.lineage,
        distribution=parameter.distribution,
        whole_shape=parameter.whole_shape if shard.count > 1 else None,
        revisions=parameter.revisions,
        initial_state=parameter.initial_state,
        last_writes=[(each or b"").hex() for each in parameter.last_writes] if shard.count > 1 else None,
    )


class Contents:
    """What a file will hold of a snapshot. It is made before the next `await` after the snapshot is taken."""

    def __init__(self, snapshot: Snapshot, lifetime: contextlib.AsyncExitStack, shard: Shard) -> None:
        self._snapshot, self._lifetime, self._shard = snapshot, lifetime, shard
        self.parameters = sorted(snapshot.parameters, key=lambda each: each.name)
        self.entries = [_entry(each, shard) for each in self.parameters]
        self._views = {
            key: view
            for entry, each in zip(self.entries, self.parameters, strict=True)
            for key, view in zip(entry.tensors(), snapshot.views(each, [each.value, *each.state.values()]), strict=True)
        }

    def name_of_revisions(self) -> str:
        """The same just if this shard holds the same."""
        return self._named([(each.name, each.trainable, each.revisions) for each in self.entries])

    def name_of_step(self) -> str:
        """The same on all shards, if they hold one training at one step."""
        facts = operator.attrgetter("run", "name", "whole_shape", "lineage", "steps", "last_writes")
        return self._named(list(map(facts, self.entries)))

    def _named(self, facts: object) -> str:
        return name_by_contents(max((each.steps for each in self.entries), default=0), facts)

    async def write(self, origin: Origin, path: Path) -> None:
        """Replace a file, whole or not at all. The snapshot's lifetime ends before the wait for the disk."""
        origin = origin._replace(part=self._shard.index, parts=self._shard.count)
        output = AtomicFile(path, self._shard.index)
        try:
            writer = Writer(output.file, origin, self.entries, {key: view.spec for key, view in self._views.items()})
            for key in writer.specs:
                async for block in self._snapshot.blocks(self._views.pop(key), BLOCK_BYTES):
                    await on_thread(writer.write, key, block)
            await self.release()
            for finish in writer.finish, output.flush, output.publish:
                await on_thread(finish)
        finally:
            await on_thread(output.close)

    async def release(self) -> None:
        self._views.clear()
        await self._lifetime.aclose()


def bytes_for(reader: Reader, entries: Sequence[Entry]) -> int:
    state = sum(byte_count(reader.specs[key]) for each in entries for key in each.state.values())
    return state + sum(bytes_of(reader.specs[each.value]) for each in entries)


async def read(store: Store, reader: Reader, entry: Entry) -> Parameter:
    """The caller has set memory aside, and adds it to the store."""
    name, whole = Name(entry.run, entry.name), reader.whole_specs[entry.value]
    parameter = await store.blank(name, whole, trainable=entry.trainable)
    parameter.algorithm, parameter.steps = entry.algorithm, entry.steps
    parameter.distribution, parameter.initial_state = entry.distribution, entry.initial_state
    for history, revision in zip(
        (parameter.value_history, parameter.state_history), reader.revisions(entry), strict=True
    ):
        history.change(revision)
    await fill(store.storage, parameter.value, reader, entry.value)
    for kind, key in entry.state.items():
        parameter.state[kind] = await store.storage.full(sizes(reader.specs[key]), parameter.value.dtype)
        await fill(store.storage, parameter.state[kind], reader, key)
    return parameter


async def verify(storage: Storage, reader: Reader, keys: Sequence[str]) -> None:
    await _side_by_side(storage, reader, functools.partial(_verify_share, reader, keys))


async def _verify_share(reader: Reader, keys: Sequence[str], share: slice) -> None:
    blocks = (block for key in keys for block in reader.blocks(key, share))
    while await on_thread(next, blocks, None) is not None:
        pass


async def fill(storage: Storage, array: DeviceArray, reader: Reader, key: str) -> None:
    """Set an array to a tensor of its size, in any type."""
    await _side_by_side(storage, reader, functools.partial(_fill_share, storage, array, reader, key))


async def _fill_share(storage: Storage, array: DeviceArray, reader: Reader, key: str, share: slice) -> None:
    saved = reader.specs[key].dtype
    for index, part in list(enumerate(chunks(array, BLOCK_BYTES // saved.itemsize * array.itemsize)))[share]:
        await storage.fill(array, part, saved, functools.partial(reader.read_block, key, index))


async def _side_by_side(storage: Storage, reader: Reader, work: Callable[[slice], Coroutine[None, None, None]]) -> None:
    """Deal blocks out to several readers, so that one hashes while another waits for the disk."""
    readers = min(storage.backend.workers, reader.most_threads)
    try:
        async with asyncio.TaskGroup() as group:
            for first in range(readers):
                group.create_task(work(slice(first, None, readers)))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
