"""What a server reads when it starts, and what it saves when it stops."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from xxhash import xxh3_64

from lossd.protos.errors import Conflict, LossdError, StorageError, quoted
from lossd.protos.shards import WHOLE, Shard
from lossd.server.parameters.reservations import Reservation
from lossd.server.parameters.snapshots.snapshot import Snapshots
from lossd.server.parameters.store import Store

from . import transfers
from .claims import Claims
from .format import Entry, FileReader, Origin
from .model_files import tensors_in
from .regrouping import open_file, open_parts
from .runs import Checkpoints, on_disk
from .state_folder import Claim, StateFolder

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_SAMPLED_BLOCKS = slice(None, None, 16)


async def load_common(store: Store, paths: Sequence[Path]) -> None:
    """Frozen tensors for every run, from files of any origin."""
    for path, names in [each for given in paths for each in tensors_in(given).items()]:
        with open_file(path, store.shard) as reader, Reservation(store.budget) as memory:
            entries = [Entry("", each.name, each.value) for each in reader.entries if each.value in names]
            memory.grow_to(transfers.bytes_for(reader, entries), reader.label)
            lineages = {} if store.shard == WHOLE else _fingerprints(path, entries)
            for entry in entries:
                parameter = await transfers.read(store, reader, entry)
                parameter.epoch, parameter.lineage, parameter.is_from_file = 0, lineages.get(entry.value, 0), True
                parameter.memory.take(memory, parameter.needed_bytes())
                for name in entry.name, *names[entry.value][1:]:
                    if store.common.setdefault(name, parameter) is not parameter:
                        raise StorageError(f"{path} holds the parameter {quoted(name)}, which is loaded already.")
        _log.info("loaded %d tensors from %s", len(entries), path)


def _fingerprints(path: Path, entries: Sequence[Entry]) -> dict[str, int]:
    """By which shards that were given different versions of a model tell so, without reading it twice."""
    with open_file(path, WHOLE) as whole:
        hashes = {entry.value: xxh3_64() for entry in entries}
        for key, each in hashes.items():
            for block in whole.blocks(key, _SAMPLED_BLOCKS):
                each.update(block.data)
    return {key: each.intdigest() for key, each in hashes.items()}


def claim_for_name(folder: StateFolder, shard: Shard) -> Claim:
    with on_disk(f"use its state folder {folder.path}"):
        try:
            return Claim(folder.path, shard)
        except BlockingIOError:
            raise Conflict(
                f"another server uses the state folder {folder.path}. Give each its own --state-dir or --name."
            ) from None


async def restore(store: Store, folder: StateFolder, claims: Claims) -> None:
    """Bring back what a named server held when it last stopped."""
    _check_same_count(folder, store.shard)
    if not (path := folder.server_file(store.shard)).exists():
        return
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(open_parts(folder.server_file, store.shard.count, store.shard, str(path)))
        memory = stack.enter_context(Reservation(store.budget))
        memory.grow_to(transfers.bytes_for(reader, reader.entries), reader.label)
        for run in {entry.run for entry in reader.entries if entry.trainable}:
            stack.enter_context(claims.for_training(run))
        for entry in reader.entries:
            parameter = await transfers.read(store, reader, entry)
            parameter.epoch, parameter.is_restored = entry.epoch, True
            parameter.lineage = entry.lineage or parameter.lineage
            writes = [bytes.fromhex(each) or None for each in entry.last_writes or ("", "")]
            parameter.value_history.last_write, parameter.state_history.last_write = writes
            store.add([parameter], memory)
    store.epochs[:0] = reader.origin.epochs
    _log.info("restored %d parameters from %s", len(store.own), path)


def _check_same_count(folder: StateFolder, shard: Shard) -> None:
    """To start empty beside parameters from another number of shards would pass for having none."""
    for its_shard, path in folder.server_files().items():
        if its_shard.count != shard.count:
            with FileReader(path, str(path)) as reader:
                if reader.entries:
                    raise Conflict(
                        f"{path} holds the parameters of shard {its_shard}, but this server is shard {shard}. "
                        "To change the number of shards, serve as before, save each run, delete its parameters, and "
                        "load it after the change. To go on without them, remove the file."
                    )


async def save_everything(store: Store, snapshots: Snapshots, folder: StateFolder, patience: float) -> None:
    """For a named server."""

    async def save() -> None:
        async with contextlib.AsyncExitStack() as lifetime:
            snapshot = await snapshots.take(lambda: list(store.own.values()), lifetime)
            contents = transfers.Contents(snapshot, lifetime, store.shard)
            with on_disk("write its parameters"):
                await contents.write(
                    Origin(id=contents.name_of_step(), epochs=store.epochs), folder.server_file(store.shard)
                )
        _log.info("saved %d parameters in %s", len(snapshot.parameters), folder.path)

    await _persevere([save], patience)


async def save_unsaved_runs(store: Store, checkpoints: Checkpoints, folder: StateFolder, patience: float) -> None:
    """For a server without a name, which will not restore them by itself."""

    async def save(run: str) -> None:
        name = await checkpoints.save_unasked(run)
        _log.warning(
            "saved the training of the run %a. To go on with it, serve with --state-dir %s and call "
            "connect(ADDRESS, run=%a).load(%a)",
            *(run, folder.path, run, name),
        )

    runs = {each.name.run for each in store.own.values() if each.has_unsaved_training()}
    await _persevere([functools.partial(save, run) for run in sorted(runs)], patience)


async def _persevere(saves: Sequence[Callable[[], Awaitable[None]]], patience: float) -> None:
    """Those that fail are tried again, for `patience` seconds from then on, since an operator may free the disk."""
    ends = None
    while True:
        failures = {}
        for save in saves:
            try:
                await save()
            except LossdError as error:
                failures[save] = error
        if not failures:
            return
        saves, cause = list(failures), next(iter(failures.values()))
        if ends is None:
            ends = time.monotonic() + patience
            _log.error("%s It keeps them, and tries again for %g seconds.", cause, patience)
        if time.monotonic() >= ends:
            raise cause
        await asyncio.sleep(min(_RETRY_SECONDS, ends - time.monotonic()))
