"""The methods of ParameterService, on messages and arrays."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from lossd.protos import parameters_pb2 as messages
from lossd.server.memory.budget import Budget

from . import uploads
from .checkpoints import restarts
from .checkpoints.claims import Claims
from .checkpoints.jobs import Heartbeats
from .checkpoints.runs import Checkpoints
from .checkpoints.state_folder import StateFolder
from .checkpoints.transactions import Phases, Transactions
from .editing import resizes, restores, writes
from .editing.edits import Editor
from .parameter import Name, Parameter
from .reads import Reads, Reply
from .snapshots.snapshot import Snapshots
from .store import Store, lock_current
from .training.rounds import Rounds


def _described(parameters: Iterable[Parameter]) -> list[messages.ParameterInfo]:
    return [each.describe() for each in sorted(parameters, key=lambda each: each.name.name)]


class ParameterService:
    """`unary` has the methods that take a request and give a response, under their names in the protocol."""

    def __init__(
        self, store: Store, host_budget: Budget, state_dir: Path, on_step: Callable[[float, int], None]
    ) -> None:
        self._store, self._folder = store, StateFolder(state_dir)
        self._rounds, self._heartbeats, self._claims = Rounds(store, on_step), Heartbeats(), Claims(store, self._folder)
        self._transactions = Transactions(self._heartbeats)
        self._host_budget, self._snapshots = host_budget, Snapshots(store.storage, host_budget, self._claims)
        self._reads = Reads(store, host_budget, self._snapshots)
        self._checkpoints = Checkpoints(store, self._folder, self._claims, self._heartbeats, self._snapshots)
        self._editor, self._is_named = Editor(store), False
        self._held = contextlib.ExitStack()
        self.unary: dict[str, Callable[[Any], Awaitable[Any]]] = {
            "List": self._list,
            "Restore": self._restore,
            "Resize": self._resize,
            "Delete": self._delete,
            "Reserve": self._rounds.reserve,
            "Sync": self._rounds.sync,
            "Scale": self._rounds.scale,
            "Step": self._step,
            "Commit": self._commit,
            "AwaitHeld": self._await_held,
            "Join": self._rounds.join,
            "Rejoin": self._rounds.rejoin,
            "Settle": self._settle,
            "Heartbeat": self._heartbeat,
            "Save": self._save,
            "SaveOnce": self._save_once,
            "Load": self._load,
            "Begin": self._begin,
            "Prepare": self._transactions.advance,
            "Finish": self._transactions.advance,
            "ListCheckpoints": self._checkpoints.describe,
            "DeleteCheckpoint": self._checkpoints.delete,
        }

    async def start(self, files: Sequence[Path], *, is_named: bool) -> None:
        """Load frozen tensors for every run, and for a named server what it held when it last stopped."""
        await restarts.load_common(self._store, files)
        if is_named:
            self._is_named = True
            self._held.callback(restarts.claim_for_name(self._folder, self._store.shard).close)
            await restarts.restore(self._store, self._folder, self._claims)

    async def before_drain(self) -> None:
        """While the server still takes new calls."""
        await self._rounds.stop_voting()

    async def save_before_stop(self, patience: float) -> None:
        await self._rounds.finish()
        await self._transactions.end_all()
        if self._is_named:
            await restarts.save_everything(self._store, self._snapshots, self._folder, patience)
        else:
            await restarts.save_unsaved_runs(self._store, self._checkpoints, self._folder, patience)

    def close(self) -> None:
        self._claims.close()
        self._held.close()

    async def put(self, request: messages.PutRequest, data: AsyncIterator[bytes]) -> messages.ParameterInfo:
        parameter = await uploads.put(self._store, self._claims, request, data)
        return parameter.describe(Name.of(request.parameter))

    async def write(self, request: messages.WriteRequest, data: AsyncIterator[bytes]) -> messages.ParameterInfo:
        return (await writes.write(self._store, self._editor, self._claims, request, data)).describe()

    def get(self, request: messages.GetRequest) -> AbstractAsyncContextManager[Reply]:
        return self._reads.get(request)

    async def _resize(self, request: messages.ResizeRequest) -> messages.ResizeResponse:
        parameter = await resizes.resize(self._store, self._editor, self._host_budget, request)
        return messages.ResizeResponse(info=parameter.describe())

    async def _restore(self, request: messages.RestoreRequest) -> messages.RestoreResponse:
        parameter = await restores.restore(self._store, self._editor, self._checkpoints, request, Phases())
        return messages.RestoreResponse(info=parameter.describe())

    async def _list(self, request: messages.ListRequest) -> messages.ListResponse:
        store = self._store
        visible = {*store.common, *[each.name.name for each in store.of_run(request.run)]}
        names = [Name(request.run, each) for each in ([request.name] if request.HasField("name") else sorted(visible))]
        with contextlib.ExitStack() as locks:
            if any(store.find(name).value is None for name in names):  # its replacement is about to be whole
                await lock_current(lambda: store.named(names), locks)
            infos, changing = [store.find(name).describe(name) for name in names], store.holds.names()
        for name, info in zip(names, infos, strict=True):
            info.is_changing = name in changing
        return messages.ListResponse(parameters=infos)

    async def _delete(self, request: messages.DeleteRequest) -> messages.DeleteResponse:
        self._store.check_own(name := Name.of(request.parameter))
        for parameter in self._store.named([name]):
            self._checkpoints.note_deletion(parameter, request.client)
        existed = self._store.remove(name)
        self._claims.release_if_unused(name.run)
        return messages.DeleteResponse(existed=existed)

    async def _step(self, request: messages.StepRequest) -> messages.StepResponse:
        for ticket in request.tickets[:1]:  # its first heartbeat may be on its way still
            self._heartbeats.hear(ticket.client)
        return await self._rounds.step(request)

    async def _commit(self, request: messages.CommitRequest) -> messages.CommitResponse:
        if request.HasField("parameter"):
            return await self._rounds.commit(request)
        self._store.holds.commit(request.id)
        return messages.CommitResponse()

    async def _await_held(self, request: messages.AwaitHeldRequest) -> messages.AwaitHeldResponse:
        return messages.AwaitHeldResponse(is_held=await self._store.holds.is_held(request.id))

    async def _settle(self, request: messages.SettleRequest) -> messages.SettleResponse:
        if not request.id:
            return await self._rounds.settle(request)
        if not self._store.holds.withdraw(request.id):
            return messages.SettleResponse(is_under_way=True)
        return self._store.commits.settle(request.id)

    async def _heartbeat(self, request: messages.HeartbeatRequest) -> messages.HeartbeatResponse:
        self._heartbeats.hear(request.client, leaving=request.leaving)
        return messages.HeartbeatResponse()

    async def _save(self, request: messages.SaveRequest) -> messages.SaveResponse:
        _, saved = await self._checkpoints.save(request)
        return messages.SaveResponse(parameters=_described(saved))

    async def _save_once(self, request: messages.SaveOnceRequest) -> messages.SaveOnceResponse:
        checkpoint, saved = await self._checkpoints.save(request)
        return messages.SaveOnceResponse(checkpoint=checkpoint, parameters=_described(saved))

    async def _load(self, request: messages.LoadRequest) -> messages.LoadResponse:
        return messages.LoadResponse(parameters=_described(await self._checkpoints.load(request, Phases())))

    async def _begin(self, request: messages.BeginRequest) -> messages.TransactionResponse:
        async def work(phases: Phases) -> messages.TransactionResponse:
            return messages.TransactionResponse(parameters=_described(await self._transact(request, phases)))

        return await self._transactions.begin(request, work)

    async def _transact(self, request: messages.BeginRequest, phases: Phases) -> list[Parameter]:
        checkpoints, source = self._checkpoints, request.source if request.HasField("source") else None
        if request.HasField("load"):
            return await checkpoints.load(request.load, phases, source)
        if request.HasField("restore"):
            async with checkpoints.lock_of(request.restore.writer.parameter.run):  # so that ranks take turns
                return [await restores.restore(self._store, self._editor, checkpoints, request.restore, phases, source)]
        return await checkpoints.save_part(request.save if request.HasField("save") else request.save_once, phases)
