"""The calls that all ranks make together in a round: each waits for the others, and then the work is done once."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, TypeVar

from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Cancelled, Conflict, DeadlineExceeded, InvalidArgument, LossdError
from lossd.server.parameters.locks import holding
from lossd.server.parameters.parameter import Name
from lossd.server.parameters.store import Store
from lossd.server.parameters.waiting import to_the_end
from lossd.server.telemetry.failures import as_failure

from . import gradients
from .barrier import Barrier
from .optimizers import Rule

Result = TypeVar("Result")

_MOST_RANKS_NAMED = 16


class _Collective:
    """Until it has begun, any rank can stop it by leaving. From then on it runs to its end, and answers again."""

    def __init__(self, world_size: int, rules: Sequence[Rule]) -> None:
        self.rules, self.has_begun = rules, False
        self.barrier: Barrier[asyncio.Future[None]] = Barrier(world_size)  # a call's future ends its wait
        self.writers: set[tuple[int, ...]] = set()  # each rank that came, with those of its tickets
        self.work: asyncio.Task[None] | None = None
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()  # a result or a LossdError

    def has_failed(self) -> bool:
        return self.outcome.done() and isinstance(self.outcome.result(), LossdError)

    def leave(self, rank: int, call: asyncio.Future[None]) -> None:
        self.barrier.leave(rank, call)
        if self.work and not self.has_begun and not self.barrier.is_full():
            self.work.cancel()
            self.work = None

    async def result(self) -> Any:
        if isinstance(outcome := await asyncio.shield(self.outcome), LossdError):
            raise type(outcome)(*outcome.args)
        return outcome


class _Request:
    """One rank's tickets, and the collective that they lead to."""

    def __init__(self, store: Store, kind: str, tickets: Sequence[pb.Ticket]) -> None:
        self.kind, self.tickets = kind, tickets
        self.parameters = parameters = [store.find(Name.of(ticket.parameter)) for ticket in tickets]
        if len(set(parameters)) < len(parameters) or len({(each.rank, each.world_size) for each in tickets}) != 1:
            raise InvalidArgument(f"{kind} needs one or more different parameters, all with one rank and world_size.")
        first, lead = tickets[0], parameters[0]
        self.rank, self.world_size, self.id = first.rank, first.world_size, (first.rank, first.sequence)
        self.writers = self.rank, *[ticket.writer for ticket in tickets]
        scalings = sum(each.round.scalings for each in parameters) if kind == "Sync" else 0
        self.key: Hashable = kind, self.world_size, scalings, *[(each.incarnation, each.round) for each in tickets]
        # Other ranks may be a round ahead of one that lost its answer.
        self.round = lead.last_round if first.round == lead.last_round.number else lead.round

    def collective(self) -> _Collective | None:
        found: _Collective | None = self.round.collectives.get(self.key)
        return None if found is None or found.has_failed() else found

    def begun(self) -> _Collective | None:
        """The collective, if it has begun with this rank in it."""
        found = self.collective()
        return found if found and found.has_begun and self.writers in found.writers else None

    def check(self) -> None:
        for parameter, ticket in zip(self.parameters, self.tickets, strict=True):
            parameter.check(ticket)

    def enrol(self) -> None:
        self.check()
        for parameter, ticket in zip(self.parameters, self.tickets, strict=True):
            parameter.enrol(ticket)


class Rounds:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._working: set[asyncio.Task[None]] = set()

    async def reserve(self, message: messages.ReserveRequest) -> messages.ReserveResponse:
        if len(message.rules) != len(message.parameters):
            raise InvalidArgument(f"there are {len(message.rules)} rules for {len(message.parameters)} parameters.")
        await gradients.reserve_state(
            self._store, list(map(Name.of, message.parameters)), list(map(Rule.of, message.rules))
        )
        return messages.ReserveResponse()

    async def sync(self, message: messages.SyncRequest) -> messages.SyncResponse:
        request = _Request(self._store, "Sync", message.tickets)
        measure = functools.partial(gradients.measure, self._store, request.parameters)
        return messages.SyncResponse(squared_norms=await self._join(request, [], message.patience, measure))

    async def scale(self, message: messages.ScaleRequest) -> messages.ScaleResponse:
        request = _Request(self._store, "Scale", message.tickets)
        if request.world_size != 1 or len(message.factors) != len(message.tickets):
            raise InvalidArgument("Scale needs a world_size of 1, and a factor for each ticket.")
        with await holding(exclusive=[each.grad_lock for each in request.parameters]):
            request.enrol()
            if request.id not in request.round.writes:
                request.round.writes.add(request.id)
                await to_the_end(gradients.scale(self._store, request.parameters, message.factors))
        return messages.ScaleResponse()

    async def step(self, message: messages.StepRequest) -> messages.StepResponse:
        rules = list(map(Rule.of, message.rules))
        if rules and len(rules) != len(message.tickets):
            raise InvalidArgument(f"there are {len(rules)} rules for {len(message.tickets)} tickets.")
        request = _Request(self._store, "Step", message.tickets)

        async def decide() -> list[messages.ParameterInfo]:
            if rules:
                await gradients.step(self._store, request.parameters, rules)
            else:
                await gradients.end_round(self._store.storage, request.parameters)
            return [parameter.describe() for parameter in request.parameters]

        if request.id in request.round.withdrawn:
            raise _withdrawn()
        return messages.StepResponse(parameters=await self._join(request, rules, message.patience, decide))

    async def settle(self, message: messages.SettleRequest) -> messages.SettleResponse:
        request = _Request(self._store, "Step", message.tickets)
        if collective := request.begun():
            await asyncio.wait([collective.outcome])
            if not collective.has_failed():
                return messages.SettleResponse(parameters=collective.outcome.result())
        request.check()
        request.round.withdrawn.add(request.id)  # in case it is still on its way
        if collective := request.collective():
            for call in collective.barrier.calls_of(request.rank):
                collective.leave(request.rank, call)
                call.set_result(None)
        return messages.SettleResponse()

    async def finish(self) -> None:
        """Wait for the work that has begun."""
        await asyncio.gather(*self._working, return_exceptions=True)

    async def _join(
        self, request: _Request, rules: Sequence[Rule], patience: float, work: Callable[[], Awaitable[Result]]
    ) -> Result:
        if not (collective := request.begun()):
            request.enrol()
            collective = request.collective() or _Collective(request.world_size, rules)
            request.round.collectives[request.key] = collective
        if len(rules) != len(collective.rules) or not all(map(Rule.agrees, rules, collective.rules)):
            disagreement = Conflict(
                f"the ranks disagree on the step of {request.parameters[0].name}: on whether to skip it, or on its "
                "options."
            )
            if collective.has_begun:
                raise disagreement
            collective.outcome.set_result(disagreement)
        if not collective.has_begun:
            await self._wait_to_begin(collective, request, patience, work)
        result: Result = await collective.result()
        return result

    async def _wait_to_begin(
        self, collective: _Collective, request: _Request, patience: float, work: Callable[[], Awaitable[Any]]
    ) -> None:
        barrier, call = collective.barrier, asyncio.get_running_loop().create_future()
        barrier.arrive(request.rank, call)
        collective.writers.add(request.writers)
        if barrier.is_full() and not collective.work:
            collective.work = asyncio.create_task(self._work(collective, request, work))
            self._working.add(collective.work)
            collective.work.add_done_callback(self._working.discard)
        try:
            ends = [collective.outcome, call]
            await asyncio.wait(ends, timeout=patience if patience > 0 else None, return_when=asyncio.FIRST_COMPLETED)
            if call.done():
                raise _withdrawn()
            if not collective.has_begun and not collective.outcome.done():
                raise _late(request, patience, barrier.missing())
        finally:
            collective.leave(request.rank, call)
            if barrier.is_empty() and not collective.has_begun and request.collective() is collective:
                del request.round.collectives[request.key]

    async def _work(self, collective: _Collective, request: _Request, work: Callable[[], Awaitable[Any]]) -> None:
        """A task of its own, which once it has begun goes on if its callers leave."""
        values = [each.value_lock for each in request.parameters if collective.rules]
        with await holding(exclusive=values + [each.grad_lock for each in request.parameters]):
            if collective.outcome.done():
                return
            collective.has_begun = True
            try:
                request.check()
                collective.outcome.set_result(await work())
            except Exception as error:
                failure = as_failure(error)
                collective.outcome.set_result(type(failure)(*failure.args))  # without frames, which hold parameters


def _withdrawn() -> Cancelled:
    return Cancelled("the step was withdrawn. Nothing was changed.")


def _late(request: _Request, seconds: float, ranks: Sequence[int]) -> DeadlineExceeded:
    subject = f"the {request.kind} of {request.parameters[0].name}"
    if not ranks:
        return DeadlineExceeded(
            f"{subject} waited {seconds:.3g} s for other calls on its parameters, such as a get or a save. "
            "Nothing was changed."
        )
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED])) + (" and others" if len(ranks) > _MOST_RANKS_NAMED else "")
    return DeadlineExceeded(
        f"rank{'s' * (len(ranks) > 1)} {named} did not come to {subject} within {seconds:.3g} s, "
        "or came with other parameters. Nothing was changed."
    )
