"""The calls of a round of training. `first` is a Backward for each shard, with which such a call may travel."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from lossd.client._concurrency.signals import sleep
from lossd.client._transports.base import Request
from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Conflict, LossdError, NotFound

from .identities import Identities
from .shards import Deadline, Shards

_POLL_SECONDS = 0.01


class Rounds:
    """Every shard has every rank's gradient of its rows and a barrier of its own, so each rank calls each shard."""

    def __init__(self, shards: Shards, identities: Identities) -> None:
        self._shards, self._identities = shards, identities
        self._unfinished: dict[int, messages.CommitRequest] = {}  # by vote: steps that not every shard has confirmed

    def sync(self, request: messages.SyncRequest, timeout: float, first: Sequence[Request] = ()) -> Any:
        replies = self._ask("Sync", request, timeout, first)
        with np.errstate(all="ignore"):
            squared_norms = np.sum([each.squared_norms[:] for each in replies], axis=0)
            maxima = np.max([each.maxima[:] for each in replies], axis=0)
        return messages.SyncResponse(squared_norms=squared_norms.tolist(), maxima=maxima.tolist())

    def scale(self, request: messages.ScaleRequest, timeout: float, first: Sequence[Request] = ()) -> Any:
        return self._ask("Scale", request, timeout, first)[0]

    def step(self, request: messages.StepRequest, timeout: float, first: Sequence[Request] = ()) -> Any:
        """Votes differ if a rank has given a call up that some shards had prepared. Those then prepare its next one."""
        deadline = Deadline(timeout)
        votes = self._prepare(request, timeout, first)
        while len(votes) > 1:
            for ticket in request.tickets:  # which raises if the shards have had different writes
                self._identities.find(ticket.parameter, deadline.left())
            sleep(_POLL_SECONDS)
            votes = self._prepare(request, deadline.left())
        return messages.StepResponse(parameters=self._commit(votes.pop(), request.tickets[0].parameter, deadline))

    def settle(self, request: messages.SettleRequest, timeout: float) -> messages.SettleResponse:
        deadline = Deadline(timeout)
        vote, *others = {each.vote for each in self._ask("Settle", request, timeout)}
        if others or not vote:
            return messages.SettleResponse()
        return messages.SettleResponse(parameters=self._commit(vote, request.tickets[0].parameter, deadline))

    def join(self, request: messages.JoinRequest, timeout: float) -> Any:
        return self._ask("Join", request, timeout)[0]

    def rejoin(self, request: messages.RejoinRequest, timeout: float) -> messages.RejoinResponse:
        replies = self._ask("Rejoin", request, timeout)
        infos = self._identities.joined([each.parameters for each in replies], timeout)
        return messages.RejoinResponse(parameters=infos)

    def finish_steps(self, deadline: Deadline) -> None:
        """Before a call that would otherwise read rows from before a step beside rows from after it."""
        for request in list(self._unfinished.values()):
            try:
                self._commit(request.id, request.parameter, deadline)
            except (Conflict, NotFound):  # a shard has lost the step, which is moot once a load has made them agree
                with contextlib.suppress(NotFound):
                    self._identities.find(request.parameter, deadline.left())
                self._unfinished.pop(request.id, None)

    def _prepare(self, request: messages.StepRequest, timeout: float, first: Sequence[Request] = ()) -> set[int]:
        """The shards' votes."""
        try:
            return {each.vote for each in self._ask("Step", request, timeout, first)}
        except LossdError as error:
            error.is_partial = False  # since no shard takes a step that one has refused
            raise

    def _commit(self, vote: int, name: pb.ParameterName, deadline: Deadline) -> list[messages.ParameterInfo]:
        self._unfinished[vote] = request = messages.CommitRequest(id=vote, parameter=name)
        replies = self._shards.ask("Commit", request, deadline.left())
        self._unfinished.pop(vote, None)
        return list(map(self._identities.join, zip(*[each.parameters for each in replies], strict=True)))

    def _ask(self, method: str, request: Any, timeout: float, first: Sequence[Request] = ()) -> list[Any]:
        return self._shards.ask(method, self._identities.with_own_tickets(request), timeout, first)
