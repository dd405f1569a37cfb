"""Checkpoints of which each shard writes a part. They may share a folder, or have one each."""

import contextlib
import copy
import secrets
import time
from collections.abc import Sequence

from lossd.protos import parameters_pb2 as messages
from lossd.protos import saves
from lossd.protos.errors import DeadlineExceeded, InvalidArgument, LossdError, NotFound, quoted
from lossd.protos.parameters_pb2 import BeginRequest, ParameterInfo, SaveInfo, TransactionResponse

from .identities import Identities, by_name
from .rounds import Rounds
from .shards import Deadline, Shards
from .transactions import Transaction

_SNAPSHOT_SECONDS = 2.0  # after which a save lets go and tries again, since what it waits for may be waiting for it
_TIDY_SECONDS = 2.0
_SAVED = "The checkpoint was written all the same."
_MIXED = "The other shards hold the checkpoint's state already, so load it again."


class Checkpoints:
    def __init__(self, shards: Shards, identities: Identities, rounds: Rounds) -> None:
        self._shards, self._identities, self._rounds = shards, identities, rounds

    def save(self, request: messages.SaveRequest, timeout: float) -> messages.SaveResponse:
        deadline, run = Deadline(timeout), request.run
        earlier = [each.number for each in saves.joined(self._folders(run, request.checkpoint, deadline))]
        # The time orders saves that overlap, the earlier numbers make up for a wrong clock, and chance parts ties.
        number = max([time.time_ns(), *earlier]) + 1 + secrets.randbelow(2**16)
        with contextlib.ExitStack() as stack:
            stack.callback(self._tidy, run)
            begins = [BeginRequest(save=each) for each in self._with_own_names(request)]
            transaction, begun = self._snapshots(begins, deadline, stack)
            transaction.prepare(SaveInfo(checkpoint=request.checkpoint, number=number, count=self._shards.count))
            transaction.commit(_SAVED)
        return messages.SaveResponse(parameters=self._described(begun))

    def save_once(self, request: messages.SaveOnceRequest, timeout: float) -> messages.SaveOnceResponse:
        deadline, run, count = Deadline(timeout), request.run, self._shards.count
        with contextlib.ExitStack() as afterwards, contextlib.ExitStack() as stack:
            begins = [BeginRequest(save_once=each) for each in self._with_own_names(request)]
            transaction, begun = self._snapshots(begins, deadline, stack)
            steps = max(each.steps for each in begun[0].parameters)
            name = saves.name_by_contents(steps, [each.digest for each in begun])
            found = saves.current(self._folders(run, name, deadline)).get(name)
            if not (found and found.is_committed and len(found.part_bytes) == count):
                afterwards.callback(self._tidy, run)
                transaction.prepare(SaveInfo(checkpoint=name, number=saves.ONLY_SAVE, count=count))
                transaction.commit(_SAVED)
        return messages.SaveOnceResponse(checkpoint=name, parameters=self._described(begun))

    def load(self, request: messages.LoadRequest, timeout: float) -> messages.LoadResponse:
        deadline, run = Deadline(timeout), request.from_run if request.HasField("from_run") else request.run
        begin = BeginRequest(load=request, source=self._find(run, request.checkpoint, deadline))
        return messages.LoadResponse(parameters=self._read([begin] * self._shards.count, deadline))

    def restore(self, request: messages.RestoreRequest, timeout: float) -> messages.RestoreResponse:
        source = self._find(request.run, request.checkpoint, deadline := Deadline(timeout))
        (info,) = self._read([BeginRequest(restore=request, source=source)] * self._shards.count, deadline)
        return messages.RestoreResponse(info=info)

    def describe(self, request: messages.ListCheckpointsRequest, timeout: float) -> messages.ListCheckpointsResponse:
        found = saves.current(self._folders(request.run, None, Deadline(timeout)))
        return messages.ListCheckpointsResponse(checkpoints=saves.described(found.values()))

    def delete(self, request: messages.DeleteCheckpointRequest, timeout: float) -> messages.DeleteCheckpointResponse:
        """Shard 0 goes first, since it is the one that knows if another job has the folder."""
        deadline = Deadline(timeout)
        first = self._shards.ask_first("DeleteCheckpoint", request, timeout)
        responses = [first, *self._shards.ask("DeleteCheckpoint", request, deadline.left())]
        return messages.DeleteCheckpointResponse(existed=any(each.existed for each in responses))

    def _folders(self, run: str, checkpoint: str | None, deadline: Deadline) -> list[Sequence[SaveInfo]]:
        """What each shard finds in its folder, of one checkpoint or of all."""
        if checkpoint == "":
            raise InvalidArgument("the checkpoint needs a name.")
        request = messages.ListCheckpointsRequest(run=run, checkpoint=checkpoint)
        return [each.saves for each in self._shards.ask("ListCheckpoints", request, deadline.left())]

    def _find(self, run: str, checkpoint: str, deadline: Deadline) -> SaveInfo:
        if save := saves.current(self._folders(run, checkpoint, deadline)).get(checkpoint):
            return save
        raise NotFound(
            f"the run {quoted(run)} has no checkpoint {quoted(checkpoint)} in the shards' state folders. If it was "
            "saved, the server no longer has it: it was deleted or pruned, or the shards had other folders then."
        )

    def _with_own_names[Save: (messages.SaveRequest, messages.SaveOnceRequest)](self, request: Save) -> list[Save]:
        copies = [copy.deepcopy(request) for _ in self._shards.all]
        for place, seen in enumerate(request.seen):
            for each, name in zip(copies, self._identities.names(seen.parameter), strict=True):
                each.seen[place].parameter.CopyFrom(name)
        return copies

    def _snapshots(
        self, requests: Sequence[BeginRequest], deadline: Deadline, stack: contextlib.ExitStack
    ) -> tuple[Transaction, list[TransactionResponse]]:
        """All of one step, although training may go on meanwhile. The transaction joins the stack."""
        self._rounds.finish_steps(deadline)
        while deadline.left():
            with contextlib.ExitStack() as attempt:
                transaction = attempt.enter_context(Transaction(self._shards, deadline))
                try:
                    begun = transaction.begin(requests, _SNAPSHOT_SECONDS)
                except DeadlineExceeded:
                    continue
                disputed = list(filter(self._identities.problem, by_name(each.parameters for each in begun)))
                if not disputed:
                    stack.enter_context(attempt.pop_all())
                    return transaction, begun
            with contextlib.suppress(NotFound):
                self._identities.find(next(filter(None, disputed[0])).parameter, deadline.left())  # or they never agree
        raise DeadlineExceeded("the shards did not come to hold one step still in time. Nothing was saved.")

    def _described(self, begun: Sequence[TransactionResponse]) -> list[ParameterInfo]:
        return list(map(self._identities.join, by_name(each.parameters for each in begun)))

    def _read(self, requests: Sequence[BeginRequest], deadline: Deadline) -> list[ParameterInfo]:
        with Transaction(self._shards, deadline) as transaction:
            transaction.begin_in_turn(requests)
            transaction.prepare()
            responses = transaction.commit(_MIXED)
        return self._identities.joined([each.parameters for each in responses], max(deadline.left(), _TIDY_SECONDS))

    def _tidy(self, run: str) -> None:
        """Remove the parts of saves that have died. What this leaves, a later save removes."""
        with contextlib.suppress(LossdError):
            responses = self._shards.ask("ListCheckpoints", messages.ListCheckpointsRequest(run=run), _TIDY_SECONDS)
            if any(each.is_saving for each in responses):
                return
            for save in saves.joined(each.saves for each in responses):
                if save.count == self._shards.count and not saves.is_whole(save):
                    dead = messages.DeleteCheckpointRequest(run=run, checkpoint=save.checkpoint, abandoned=save.number)
                    self._shards.ask("DeleteCheckpoint", dead, _TIDY_SECONDS)
