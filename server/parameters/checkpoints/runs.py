"""Save and Load: a run's checkpoints, and what must hold before one is overwritten or takes effect."""

import asyncio
import contextlib
import datetime
import secrets
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from lossd.protos import parameters_pb2 as messages
from lossd.protos import saves
from lossd.protos.errors import Conflict, InvalidArgument, NotFound, StorageError, quoted
from lossd.protos.shards import MOST_SHARDS, WHOLE
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.replacement import replace
from lossd.server.parameters.snapshots.snapshot import Snapshots
from lossd.server.parameters.store import Store, check_name
from lossd.server.parameters.waiting import on_thread

from .claims import Claims
from .format import Origin, Reader
from .jobs import Heartbeats, job_of
from .loads import Load
from .state_folder import StateFolder
from .transactions import Phases
from .transfers import Contents

SaveRequest = messages.SaveRequest | messages.SaveOnceRequest

_MOST_DELETIONS = 4096


@contextlib.contextmanager
def on_disk(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"the server cannot {doing}: {error.strerror or error}.") from None


def _label(run: str, checkpoint: str) -> str:
    if not checkpoint:
        raise InvalidArgument("the checkpoint needs a name.")
    check_name("checkpoint", checkpoint)
    check_name("run", run, may_be_empty=True)
    return f"the checkpoint {quoted(checkpoint)}"


class Checkpoints:
    def __init__(
        self, store: Store, folder: StateFolder, claims: Claims, heartbeats: Heartbeats, snapshots: Snapshots
    ) -> None:
        self._snapshots = snapshots
        self._store, self._folder, self._claims, self._heartbeats = store, folder, claims, heartbeats
        self._deleted_by_their_job: deque[int] = deque(maxlen=_MOST_DELETIONS)  # lineages
        # By run, or by a part's file. Without them a slow save could publish its older state over a quicker one's.
        self._locks: weakref.WeakValueDictionary[str | Path, asyncio.Lock] = weakref.WeakValueDictionary()
        self._saving: Counter[str] = Counter()  # transactions, by run

    async def save(self, request: SaveRequest) -> tuple[str, list[Parameter]]:
        """On a single server. Gives the checkpoint's name, and what it holds."""
        if self._store.shard != WHOLE:
            raise InvalidArgument("a shard saves its part of a checkpoint by Begin, Prepare and Finish.")
        run, is_once = request.run, isinstance(request, messages.SaveOnceRequest)
        async with self.lock_of(run), contextlib.AsyncExitStack() as lifetime:
            contents = await self._take(request, lifetime)
            name = request.checkpoint if isinstance(request, messages.SaveRequest) else contents.name_of_revisions()
            holders, path = [each.saved_in for each in contents.parameters], self._folder.checkpoint(run, name)
            with on_disk(f"write {_label(run, name)}"):
                if not (is_once and path.exists()):
                    with self._claims.for_writing(run):
                        await contents.write(Origin(run, name, secrets.token_hex(8), for_state_dict=is_once), path)
                        await on_thread(self._folder.remove, run, name, bool)  # the parts of earlier saves
        self._note_saved(run, name, holders, replaces=not is_once)
        return name, contents.parameters

    async def save_part(self, request: SaveRequest, phases: Phases) -> list[Parameter]:
        """On a shard."""
        run, is_once = request.run, isinstance(request, messages.SaveOnceRequest)
        self._saving[run] += 1
        try:
            async with contextlib.AsyncExitStack() as lifetime:
                contents = await self._take(request, lifetime)
                holders = [each.saved_in for each in contents.parameters]
                infos = [each.describe() for each in contents.parameters]
                begun = messages.TransactionResponse(parameters=infos, digest=contents.name_of_revisions())
                save = (await phases.begun(begun)).save
                await self._write_part(contents, run, save, for_state_dict=is_once)
            await phases.prepared()
            with on_disk(f"write {_label(run, save.checkpoint)}"):
                await on_thread(self._folder.commit, run, save, self._store.shard)
        finally:
            self._saving -= Counter([run])
        self._note_saved(run, save.checkpoint, holders, replaces=not is_once)
        return contents.parameters

    async def save_unasked(self, run: str) -> str:
        """Gives the checkpoint's name. Shards cannot agree on one, but find the same if they hold the same step."""
        if self._store.shard == WHOLE:
            name = datetime.datetime.now(datetime.UTC).strftime("stopped-%Y%m%d-%H%M%S-%f")
            return (await self.save(messages.SaveRequest(run=run, checkpoint=name)))[0]
        async with contextlib.AsyncExitStack() as lifetime:
            contents = await self._take(messages.SaveRequest(run=run, checkpoint="stopped"), lifetime)
            name = f"stopped-{contents.name_of_step()}"
            save = messages.SaveInfo(checkpoint=name, number=saves.ONLY_SAVE, count=self._store.shard.count)
            await self._write_part(contents, run, save)
        return name

    async def load(
        self, request: messages.LoadRequest, phases: Phases, save: messages.SaveInfo | None = None
    ) -> list[Parameter]:
        check_name("run", request.run, may_be_empty=True)
        from_run = request.from_run if request.HasField("from_run") else request.run
        async with self.lock_of(request.run):
            with await self.open(from_run, request.checkpoint, save) as reader, contextlib.ExitStack() as stack:
                source = Load(self._store, self._heartbeats, reader, request, phases)
                if any(entry.trainable for entry in source.entries):
                    stack.enter_context(self._claims.for_training(request.run))
                await source.check_undoes_no_training()
                await phases.begun()
                return await replace(self._store, source)

    async def open(self, run: str, checkpoint: str, save: messages.SaveInfo | None = None) -> Reader:
        """This shard's rows. Unless a client has chosen the `save`, it is the one that this folder shows."""
        label = _label(run, checkpoint)
        if save is not None and (save.checkpoint != checkpoint or not 1 <= save.count <= MOST_SHARDS):
            raise InvalidArgument(f"the source is no save of {label}.")
        if save is None:
            with on_disk(f"find {label}"):
                save = await on_thread(self._folder.find, run, checkpoint)
        if save is None:
            raise NotFound(
                f"the run {quoted(run)} has no checkpoint {quoted(checkpoint)} in the server's state folder, "
                f"{self._folder.path}. If it was saved, the server no longer has it: it was deleted or pruned, or "
                "the server had another folder then."
            )
        return self._folder.open(run, save, self._store.shard, label)

    async def describe(self, request: messages.ListCheckpointsRequest) -> messages.ListCheckpointsResponse:
        was_saving = request.run in self._saving
        with on_disk("list the checkpoints"):
            if request.HasField("checkpoint"):
                _label(request.run, request.checkpoint)
                found = await on_thread(self._folder.saves_named, request.run, request.checkpoint)
            else:
                found = (await on_thread(self._folder.saves, request.run))[request.run]
        return messages.ListCheckpointsResponse(
            checkpoints=saves.described(saves.current([found]).values()),
            saves=found,
            is_saving=was_saving or request.run in self._saving,
        )

    async def delete(self, request: messages.DeleteCheckpointRequest) -> messages.DeleteCheckpointResponse:
        run, checkpoint, abandoned = request.run, request.checkpoint, request.abandoned
        with on_disk(f"delete {_label(run, checkpoint)}"):
            async with self.lock_of(run):
                existed = bool(await on_thread(self._folder.files_of, run, checkpoint))
                if existed and not (abandoned and run in self._saving):
                    with self._claims.for_writing(run):
                        await on_thread(self._folder.remove, run, checkpoint, lambda number: abandoned in (0, number))
        if not abandoned:
            self._forget(run, checkpoint)
        return messages.DeleteCheckpointResponse(existed=existed)

    def lock_of(self, run_or_part: str | Path) -> asyncio.Lock:
        return self._locks.setdefault(run_or_part, asyncio.Lock())

    def note_deletion(self, parameter: Parameter, client: int) -> None:
        """One rank deletes a parameter for all, so the others may then save without it."""
        if parameter.trainers and parameter.trainers <= job_of(client, self._store.of_run(parameter.name.run)):
            self._deleted_by_their_job.append(parameter.lineage)

    async def _take(self, request: SaveRequest, lifetime: contextlib.AsyncExitStack) -> Contents:
        store, run = self._store, request.run
        names: list[Name] = []
        if isinstance(request, messages.SaveRequest):
            _label(run, request.checkpoint)
        elif not (names := [Name(run, name) for name in sorted(set(request.names))]):
            raise InvalidArgument("there are no parameters to save.")
        snapshot = await self._snapshots.take(lambda: store.named(names) if names else store.of_run(run), lifetime)
        contents = Contents(snapshot, lifetime, store.shard)
        if not (names or contents.parameters):
            raise NotFound(f"the run {quoted(run)} has no parameters to save.")
        for each in request.seen:
            self._check_seen(each)
        for name in names:
            store.check_own(name)
            store.find(name)
        return contents

    async def _write_part(
        self, contents: Contents, run: str, save: messages.SaveInfo, *, for_state_dict: bool = False
    ) -> None:
        shard, label = self._store.shard, _label(run, save.checkpoint)
        if save.count != shard.count or shard == WHOLE or not save.number:
            raise InvalidArgument(
                f"shard {shard} has no part in a save of {save.count} parts with the number {save.number}."
            )
        path = self._folder.part(run, save, shard, pending=True)
        async with self.lock_of(path):
            with on_disk(f"write {label}"):
                if not self._folder.find_part(run, save, shard):  # as it does if another rank has saved the same
                    with self._claims.for_writing(run):
                        origin = Origin(run, save.checkpoint, f"{save.number:016x}", for_state_dict=for_state_dict)
                        await contents.write(origin, path)

    def _note_saved(self, run: str, checkpoint: str, holders: Iterable[set[str] | None], *, replaces: bool) -> None:
        """`holders` are the parameters' `saved_in` when the snapshot was taken, which a step replaces."""
        if replaces:
            self._forget(run, checkpoint)
        for names in holders:
            if names is not None:
                names.add(checkpoint)

    def _forget(self, run: str, checkpoint: str) -> None:
        for parameter in self._store.of_run(run):
            if parameter.saved_in:
                parameter.saved_in.discard(checkpoint)

    def _check_seen(self, seen: messages.SaveRequest.Seen) -> None:
        """A job that saves means to save its own training, and would otherwise overwrite that with something else."""
        self._store.check_not_lost(seen.parameter)
        if not seen.lineage or seen.lineage in self._deleted_by_their_job:
            return
        if (parameter := self._store.own.get(name := Name.of(seen.parameter))) is None:
            raise Conflict(
                f"{name}, which this job was training, is gone. Nothing was saved. To save without it, delete it first."
            )
        if parameter.lineage != seen.lineage:
            raise Conflict(
                f"{name} is not the one that this job was training: it was replaced, loaded or taken over. "
                "Nothing was saved. To save it all the same, attach to it first."
            )
