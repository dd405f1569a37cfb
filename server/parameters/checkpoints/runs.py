"""Save and Load: a run's checkpoints, and what must hold before one is overwritten or takes effect."""

import asyncio
import contextlib
import secrets
import weakref
from collections import deque
from collections.abc import Iterator, Sequence

from xxhash import xxh3_64_hexdigest

from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, InvalidArgument, NotFound, StorageError, quoted
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.replacement import Source, replace
from lossd.server.parameters.snapshots.snapshot import Snapshot, Snapshots
from lossd.server.parameters.store import Store, check_name
from lossd.server.parameters.waiting import on_thread

from . import transfers
from .claims import Claims
from .format import Entry, Origin, Reader, tensors_of
from .jobs import Heartbeats, job_of
from .state_folder import StateFolder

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


def _name_for(parameters: Sequence[Parameter]) -> str:
    contents = [(each.name.name, each.trainable, each.revisions) for each in parameters]
    return f"step-{max(each.steps for each in parameters)}-{xxh3_64_hexdigest(repr(contents).encode())[:12]}"


class Checkpoints:
    def __init__(
        self, store: Store, folder: StateFolder, claims: Claims, heartbeats: Heartbeats, snapshots: Snapshots
    ) -> None:
        self._snapshots = snapshots
        self._store, self._folder, self._claims, self._heartbeats = store, folder, claims, heartbeats
        self._deleted_by_their_job: deque[int] = deque(maxlen=_MOST_DELETIONS)  # lineages
        # By run. Without them a slow save could publish its older state over a quicker one's.
        self._run_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def save(self, run: str, checkpoint: str, seen: Sequence[messages.SaveRequest.Seen] = ()) -> list[Parameter]:
        _label(run, checkpoint)
        async with self._lock_of(run), contextlib.AsyncExitStack() as lifetime:
            snapshot = await self._snapshots.take(lambda: self._store.of_run(run), lifetime)
            if not snapshot.parameters:
                raise NotFound(f"the run {quoted(run)} has no parameters to save.")
            for each in seen:
                self._check_seen(each)
            await self._write(snapshot, lifetime, run, checkpoint)
        return snapshot.parameters

    async def save_once(self, request: messages.SaveOnceRequest) -> tuple[str, list[Parameter]]:
        """The checkpoint's name, and what it holds."""
        run, names = request.run, [Name(request.run, name) for name in sorted(set(request.names))]
        if not names:
            raise InvalidArgument("there are no parameters to save.")
        for name in names:
            self._store.check_own(name)
        async with self._lock_of(run), contextlib.AsyncExitStack() as lifetime:
            snapshot = await self._snapshots.take(lambda: self._store.named(names), lifetime)
            for each in request.seen:
                self._check_seen(each)
            checkpoint = _name_for(parameters := list(map(self._store.find, names)))
            if self._exists(run, checkpoint):
                for parameter in parameters:
                    if parameter.saved_in is not None:
                        parameter.saved_in.add(checkpoint)
            else:
                await self._write(snapshot, lifetime, run, checkpoint, for_state_dict=True)
        return checkpoint, parameters

    async def load(self, request: messages.LoadRequest) -> list[Parameter]:
        check_name("run", request.run, may_be_empty=True)
        from_run = request.from_run if request.HasField("from_run") else request.run
        async with self._lock_of(request.run):
            with self.open(from_run, request.checkpoint) as reader, contextlib.ExitStack() as stack:
                source = _Checkpoint(self._store, self._heartbeats, reader, request, is_own=from_run == request.run)
                if any(entry.trainable for entry in source.entries):
                    stack.enter_context(self._claims.for_training(request.run))
                await source.may_replace()
                return await replace(self._store, source)

    def open(self, run: str, checkpoint: str) -> Reader:
        if not self._exists(run, checkpoint):
            raise NotFound(
                f"the run {quoted(run)} has no checkpoint {quoted(checkpoint)} in the server's state folder, "
                f"{self._folder.path}. If it was saved, the server no longer has it: it was deleted or pruned, or "
                "the server had another folder then."
            )
        return Reader(self._folder.checkpoint(run, checkpoint), _label(run, checkpoint))

    async def describe(self, request: messages.ListCheckpointsRequest) -> messages.ListCheckpointsResponse:
        with on_disk("list the checkpoints"):
            found = await on_thread(self._folder.checkpoints, request.run)
        infos = [messages.CheckpointInfo(name=each.name, bytes=each.nbytes, saved=each.saved) for each in found]
        return messages.ListCheckpointsResponse(checkpoints=infos)

    async def delete(self, request: messages.DeleteCheckpointRequest) -> messages.DeleteCheckpointResponse:
        run, checkpoint = request.run, request.checkpoint
        label, path = _label(run, checkpoint), self._folder.checkpoint(run, checkpoint)
        async with self._lock_of(run):
            with on_disk(f"delete {label}"):
                if existed := path.exists():
                    with self._claims.for_writing(run):
                        self._forget(run, checkpoint)
                        await on_thread(path.unlink, True)
        return messages.DeleteCheckpointResponse(existed=existed)

    def note_deletion(self, parameter: Parameter, client: int) -> None:
        """One rank deletes a parameter for all, so the others may then save without it."""
        if parameter.trainers and parameter.trainers <= job_of(client, self._store.of_run(parameter.name.run)):
            self._deleted_by_their_job.append(parameter.lineage)

    def _exists(self, run: str, checkpoint: str) -> bool:
        with on_disk(f"find {_label(run, checkpoint)}"):
            return self._folder.checkpoint(run, checkpoint).exists()

    async def _write(
        self,
        snapshot: Snapshot,
        lifetime: contextlib.AsyncExitStack,
        run: str,
        checkpoint: str,
        *,
        for_state_dict: bool = False,
    ) -> None:
        holders = [each.saved_in for each in snapshot.parameters if each.saved_in is not None]
        origin = Origin(run, checkpoint, secrets.token_hex(8), for_state_dict=for_state_dict)
        with on_disk(f"write {_label(run, checkpoint)}"), self._claims.for_writing(run):
            path = self._folder.checkpoint(run, checkpoint)
            await transfers.write(snapshot, lifetime, origin, path)
        self._forget(run, checkpoint)
        for names in holders:
            names.add(checkpoint)

    def _lock_of(self, run: str) -> asyncio.Lock:
        return self._run_locks.setdefault(run, asyncio.Lock())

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


class _Checkpoint(Source):
    def __init__(
        self, store: Store, heartbeats: Heartbeats, reader: Reader, request: messages.LoadRequest, *, is_own: bool
    ) -> None:
        self._store, self._heartbeats, self._reader, self._request = store, heartbeats, reader, request
        held = {entry.name: entry._replace(run=request.run) for entry in reader.entries}  # it may be another run's
        if request.frozen:
            held = {name: entry.frozen() for name, entry in held.items()}
        self._saved_in = {request.checkpoint} if is_own else None
        if missing := [name for name in request.only if name not in held]:
            raise NotFound(f"{reader.label} has no parameter {quoted(missing[0])}.")
        self.entries: list[Entry] = [held[name] for name in dict.fromkeys(request.only or held)]
        self.id, self.names = request.id, [Name(entry.run, entry.name) for entry in self.entries]
        self.nbytes, self.label = transfers.bytes_for(reader, self.entries), reader.label

    async def may_replace(self) -> bool:
        if self._request.take_over:
            return True
        job = job_of(self._request.client, self._store.of_run(self._request.run))
        for parameter in self._store.named(self.names):
            if await self._heartbeats.any_is_alive(parameter.trainers - job):
                raise Conflict(
                    f"another job is training {parameter.name}, and {self.label} would undo its work. Give each job a "
                    "run of its own. Pass only= to load some parameters, or take_over=True to shut that job out."
                )
        return True

    async def secure(self) -> None:
        await transfers.verify(self._store.storage, self._reader, tensors_of(self.entries))

    async def build(self) -> list[Parameter]:
        parameters = [await transfers.read(self._store, self._reader, entry) for entry in self.entries]
        for parameter in parameters:
            parameter.saved_in = set(self._saved_in) if self._saved_in and parameter.steps else None
        return parameters
