"""The calls that make up a round of training, but for those that add to gradients."""

import itertools
import time
from collections.abc import Callable, Sequence

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import InvalidArgument
from lossd.server.parameters.parameter import Name, Parameter
from lossd.server.parameters.store import Store

from . import gradients
from .collectives import Collectives, Request, Terms, Work
from .optimizers import Rule, Scaling
from .votes import Votes


class Rounds:
    def __init__(self, store: Store, on_step: Callable[[float, int], None]) -> None:
        """`on_step` hears of each update's seconds, and of the rows that had a gradient from lookups."""
        self._store, self._on_step, self._collectives = store, on_step, Collectives()
        self._votes = Votes(store, self._collectives, self._decide)

    async def reserve(self, message: messages.ReserveRequest) -> messages.ReserveResponse:
        if len(message.rules) != len(message.parameters):
            raise InvalidArgument(f"there are {len(message.rules)} rules for {len(message.parameters)} parameters.")
        await gradients.reserve_state(
            self._store, list(map(Name.of, message.parameters)), list(map(Rule.of, message.rules))
        )
        return messages.ReserveResponse()

    async def sync(self, message: messages.SyncRequest) -> messages.SyncResponse:
        request = Request(self._store, "Sync", message.tickets, message.maximum)

        async def measure(terms: list[Terms]) -> list[float]:
            return await gradients.measure(self._store, request.parameters, maximum=message.maximum)

        sizes = await self._collectives.meet(request, [], message.patience, Work(measure))
        return messages.SyncResponse(maxima=sizes) if message.maximum else messages.SyncResponse(squared_norms=sizes)

    async def scale(self, message: messages.ScaleRequest) -> messages.ScaleResponse:
        if len(message.factors) != len(message.tickets) or len(message.bounds) not in (0, len(message.tickets)):
            raise InvalidArgument("Scale needs a factor for each ticket, and bounds for each or for none.")
        scalings = [Scaling.of(*each) for each in itertools.zip_longest(message.factors, message.bounds)]
        request = Request(self._store, "Scale", message.tickets)

        async def scale(terms: list[Terms]) -> None:
            await gradients.scale(self._store, request.parameters, terms[0])

        await self._collectives.meet(request, scalings, message.patience, Work(scale))
        return messages.ScaleResponse()

    async def step(self, message: messages.StepRequest) -> messages.StepResponse:
        rules = list(map(Rule.of, message.rules))
        if len(rules) == 1:
            rules *= len(message.tickets)
        if rules and len(rules) != len(message.tickets):
            raise InvalidArgument(f"there are {len(rules)} rules for {len(message.tickets)} tickets.")
        request, is_shard = Request(self._store, "Step", message.tickets), self._store.shard.count > 1

        async def decide(terms: list[Terms]) -> messages.StepResponse:
            if is_shard:
                return messages.StepResponse(vote=await self._votes.prepare(request, _merged(terms)))
            await self._decide(request.parameters, _merged(terms))
            return messages.StepResponse(parameters=[parameter.description() for parameter in request.parameters])

        if is_shard:
            self._votes.cast(request)
        work = Work(decide, lambda terms: gradients.step_locks(request.parameters, _merged(terms)) if rules else [])
        response: messages.StepResponse = await self._collectives.meet(request, rules, message.patience, work)
        return response

    async def _decide(self, parameters: Sequence[Parameter], rules: Sequence[Rule]) -> None:
        """Take the step, or without rules skip it."""
        if rules:
            started, rows = time.monotonic(), await gradients.step(self._store, parameters, rules)
            self._on_step(time.monotonic() - started, rows)
        else:
            await gradients.end_round(self._store.storage, parameters)

    async def commit(self, message: messages.CommitRequest) -> messages.CommitResponse:
        name = Name.of(message.parameter)
        return await self._votes.commit(name, message.id, is_taken_elsewhere=message.is_taken_elsewhere)

    async def settle(self, message: messages.SettleRequest) -> messages.SettleResponse:
        request = Request(self._store, "Step", message.tickets)
        if self._store.shard.count > 1:
            return messages.SettleResponse(vote=await self._votes.settle(request))
        response = await self._collectives.settle(request)
        return messages.SettleResponse(parameters=response and response.parameters)

    async def join(self, message: messages.JoinRequest) -> messages.JoinResponse:
        counted = self._with_rejoins("Join", message)
        news = [(parameter, ticket) for parameter, ticket, count in counted if parameter.joins.is_news(ticket, count)]
        for parameter, ticket in news:
            parameter.check(ticket)
        for parameter, ticket in news:
            parameter.joins.join(ticket, divide_by_active_ranks=message.divide_by_active_ranks)
        self._collectives.reconsider()
        return messages.JoinResponse()

    async def rejoin(self, message: messages.RejoinRequest) -> messages.RejoinResponse:
        counted = self._with_rejoins("Rejoin", message)
        for parameter, _, count in counted:
            parameter.joins.rejoin(count)
        self._collectives.reconsider()
        return messages.RejoinResponse(parameters=[parameter.describe() for parameter, _, _ in counted])

    async def stop_voting(self) -> None:
        await self._votes.stop()

    async def finish(self) -> None:
        """Wait for the work that has begun."""
        await self._collectives.finish()

    def _with_rejoins(
        self, kind: str, message: messages.JoinRequest | messages.RejoinRequest
    ) -> list[tuple[Parameter, pb.Ticket, int]]:
        """Its tickets may be of an earlier round, but not of another job."""
        if len(message.rejoins) != len(message.tickets):
            raise InvalidArgument(f"{kind} needs a count of rejoins for each ticket.")
        parameters = Request(self._store, kind, message.tickets).parameters
        for parameter, ticket in zip(parameters, message.tickets, strict=True):
            parameter.check_incarnation(ticket)
            parameter.check_job(ticket)
        return list(zip(parameters, message.tickets, message.rejoins, strict=True))


def _merged(by_rank: Sequence[Sequence[Rule]]) -> Sequence[Rule]:
    """One for each parameter, of the ranks' rules, which agree."""
    if len(by_rank) == 1:
        return by_rank[0]
    by_parameter = zip(*by_rank, strict=True)
    return [next((each for each in rules if each.zero_if_missing), rules[0]) for rules in by_parameter]
