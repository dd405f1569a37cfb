"""A shard's step in two phases: it prepares and votes, and any rank commits once all shards have given one vote.

A vote is a hash of the ranks' calls, so equal votes mean that every shard has prepared the very same calls. A rank
gives a call up only if some shard has refused or withdrawn it, and so no rank commits what another has given up.
The hash also covers the writes that the step builds on, since it would hide one that has reached only some shards.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import Conflict, LossdError, Unavailable
from lossd.protos.parameters_pb2 import CommitResponse
from lossd.server.parameters.locks import holding, holding_now
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.store import Store
from lossd.server.telemetry.failures import as_failure

from . import gradients
from .collectives import Collectives, Request
from .optimizers import Rule

Decide = Callable[[Sequence[Parameter], Sequence[Rule]], Awaitable[None]]

_COMMIT_SECONDS, _POLL_SECONDS = 5.0, 0.01


@dataclass(slots=True)
class PreparedStep:
    """It holds no lock, so one that is never committed is in nobody's way."""

    vote: int
    calls: list[tuple[int, int]]  # each rank and its sequence number
    attempt: int
    tickets: Sequence[pb.Ticket]  # one rank's
    rules: Sequence[Rule]  # none for a skip
    is_taken_elsewhere: bool = False
    outcome: asyncio.Future[CommitResponse | LossdError] | None = None  # from its commit on


class Votes:
    def __init__(self, store: Store, collectives: Collectives, decide: Decide) -> None:
        self._store, self._collectives, self._decide = store, collectives, decide
        self._is_stopping, self._last_prepared = False, -math.inf

    def cast(self, request: Request) -> None:
        """Before a rank's Step meets the others. If it is a new one, those that were prepared have to meet again."""
        now, prepared = request.round, request.round.prepared
        if request.id in now.withdrawn or (prepared and (prepared.outcome or request.id in prepared.calls)):
            return
        request.check()
        now.ballots[request.rank] = request.id[1]
        if prepared:
            now.attempts = max(now.attempts, prepared.attempt + 1)

    async def prepare(self, request: Request, rules: Sequence[Rule]) -> int:
        """Once all ranks have come. Returns the vote."""
        if self._is_stopping:
            raise Unavailable("the shard is stopping, and takes no more steps.")
        now, joined = request.round, request.joined()
        calls, attempt = sorted(each for each in now.ballots.items() if each[0] not in joined), now.attempts
        if rules:
            await gradients.prepare_step(self._store, request.parameters, rules)
        ruled = zip(request.parameters, rules, strict=False)
        writes = [each.last_writes for each, rule in ruled if each.has_gradient or rule.zero_if_missing]
        vote = xxh3_64_intdigest(repr((calls, list(filter(any, writes)))).encode()) or 1
        prepared = PreparedStep(vote, calls, attempt, request.tickets, rules)
        for parameter in request.parameters:
            parameter.round.prepared = prepared
        self._last_prepared = time.monotonic()
        return vote

    async def stop(self) -> None:
        """Prepare no more steps, and wait for the commits of those that are, so that all shards stop at one step."""
        self._is_stopping = True
        if self._store.shard.count > 1:
            await self._collectives.finish()
        while time.monotonic() < self._last_prepared + _COMMIT_SECONDS and any(
            each.round.prepared for each in self._store.own.values()
        ):
            await asyncio.sleep(_POLL_SECONDS)

    async def settle(self, request: Request) -> int:
        """The vote of the step that has this call, or else 0. Either way, no later one will have it."""
        await self._collectives.settle(request)
        request.round.withdrawn.add(request.id)
        prepared: PreparedStep | None = request.round.prepared
        return prepared.vote if prepared and request.id in prepared.calls else 0

    async def commit(self, name: Name, vote: int, *, is_taken_elsewhere: bool) -> CommitResponse:
        parameter = self._store.find(name)
        candidates = parameter.round.prepared, parameter.last_round.prepared
        if not (prepared := next((each for each in candidates if each and each.vote == vote), None)):
            raise Conflict(
                f"the step of {name} was prepared, but is gone: the server has restarted, or the parameter was "
                "replaced, loaded or taken over. Resume from a checkpoint."
            )
        prepared.is_taken_elsewhere |= is_taken_elsewhere
        taking: asyncio.Future[CommitResponse | LossdError]
        prepared.outcome = taking = prepared.outcome or self._collectives.start(self._take(prepared))
        if isinstance(outcome := taking.result() if taking.done() else await asyncio.shield(taking), LossdError):
            if prepared.outcome is taking:
                prepared.outcome = None  # so that it can be tried again
            raise type(outcome)(*outcome.args)
        return outcome

    async def _take(self, prepared: PreparedStep) -> CommitResponse | LossdError:
        try:
            request, rules = Request(self._store, "Step", prepared.tickets), prepared.rules
            parameters = request.parameters
            locks = [*(gradients.step_locks(parameters, rules) if rules else ()), *[p.grad_lock for p in parameters]]
            with holding_now(shared=(), exclusive=locks) or await holding(exclusive=locks):
                request.check()
                if not prepared.is_taken_elsewhere and (lost := [each for each in parameters if each.take_overs]):
                    raise Conflict(f"{lost[0].name} is being taken over by another job.")
                for parameter in parameters:
                    parameter.round.vote = prepared.vote
                await self._decide(parameters, rules)
                return CommitResponse(parameters=[parameter.description() for parameter in parameters])
        except Exception as error:
            failure = as_failure(error)
            return type(failure)(*failure.args)  # without frames, which hold parameters
