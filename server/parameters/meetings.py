"""Sync and Step: every rank arrives, and then the work is done once."""

import asyncio
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from ...protos import lossd_pb2 as pb
from ...protos import parameters_pb2 as messages
from ...protos.errors import Conflict, DeadlineExceeded, InvalidArgument, LossdError
from ..failures import as_failure
from . import training
from .locks import holding
from .optimizers import Rule
from .parameter import Name, Parameter
from .store import Store

Result = TypeVar("Result")

_MOST_RANKS_NAMED = 16


class _Meeting:
    def __init__(self, subject: object, rules: Sequence[Rule]) -> None:
        self.subject, self.rules = subject, rules
        self.present: Counter[int] = Counter()  # by rank. A call that is sent again may overlap its first.
        self.members: set[tuple[int, tuple[int, ...]]] = set()  # each rank that came, with its writers
        self.work: asyncio.Task[None] | None = None
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()  # a result or a LossdError

    def has_failed(self) -> bool:
        return self.outcome.done() and isinstance(self.outcome.result(), LossdError)


class Meetings:
    """A parameter's last meeting of each kind is remembered, to answer a call that is sent again."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: weakref.WeakKeyDictionary[Parameter, dict[str, _Meeting]] = weakref.WeakKeyDictionary()
        self._working: set[asyncio.Task[None]] = set()

    async def sync(self, request: messages.SyncRequest) -> list[float]:
        async def measure(parameters: Sequence[Parameter]) -> list[float]:
            for parameter in parameters:
                parameter.check_whole()
            norms = [await training.squared_norm(self._store.storage, each) for each in parameters]
            for parameter in parameters:
                parameter.round.is_synced = True
            return norms

        return await self._meet("Sync", request.tickets, [], request.patience, measure)

    async def step(self, request: messages.StepRequest) -> list[messages.ParameterInfo]:
        rules = list(map(Rule.of, request.rules))
        if rules and len(rules) != len(request.tickets):
            raise InvalidArgument(f"there are {len(rules)} rules for {len(request.tickets)} tickets.")

        async def decide(parameters: Sequence[Parameter]) -> list[messages.ParameterInfo]:
            if rules:
                await training.step(self._store, parameters, rules)
            else:
                await training.end_round(self._store.storage, parameters)
            return [parameter.describe() for parameter in parameters]

        return await self._meet("Step", request.tickets, rules, request.patience, decide)

    async def finish(self) -> None:
        """Wait for the work that has begun."""
        await asyncio.gather(*self._working)

    async def _meet(
        self,
        kind: str,
        tickets: Sequence[pb.Ticket],
        rules: Sequence[Rule],
        patience: float,
        work: Callable[[Sequence[Parameter]], Awaitable[Result]],
    ) -> Result:
        parameters = [self._store.find(Name.of(ticket.parameter)) for ticket in tickets]
        if len(set(parameters)) < len(parameters) or len({(each.rank, each.world_size) for each in tickets}) != 1:
            raise InvalidArgument(f"{kind} needs one or more different parameters, all with one rank and world_size.")
        rank, world_size = tickets[0].rank, tickets[0].world_size
        subject = world_size, [(ticket.incarnation, ticket.round) for ticket in tickets]
        member = rank, tuple(ticket.writer for ticket in tickets)

        meeting = self._last.get(parameters[0], {}).get(kind)
        is_same = meeting and meeting.subject == subject and not meeting.has_failed()
        if not (meeting and is_same and meeting.work and member in meeting.members):
            for parameter, ticket in zip(parameters, tickets):
                parameter.check(ticket)
            for parameter, ticket in zip(parameters, tickets):
                parameter.enrol(ticket)
            if not (meeting and is_same and (meeting.present or meeting.work)):
                meeting = self._last.setdefault(parameters[0], {})[kind] = _Meeting(subject, rules)
        if len(rules) != len(meeting.rules) or not all(map(Rule.agrees, rules, meeting.rules)):
            disagreement = Conflict(
                f"the ranks disagree on the step of {parameters[0].name}: on whether to skip it, or on its options."
            )
            if meeting.work:
                raise disagreement
            meeting.outcome.set_result(disagreement)

        meeting.present += Counter([rank])
        meeting.members.add(member)
        if len(meeting.present) == world_size and not meeting.work and not meeting.outcome.done():
            meeting.work = asyncio.create_task(self._work(meeting, parameters, tickets, work))
            self._working.add(meeting.work)
            meeting.work.add_done_callback(self._working.discard)
        try:
            await asyncio.wait([meeting.outcome], timeout=patience if patience > 0 else None)
            if not meeting.work and not meeting.outcome.done():
                absent = [each for each in range(world_size) if each not in meeting.present]
                raise _missing(kind, parameters[0], patience, absent)
            outcome: Result | LossdError = await asyncio.shield(meeting.outcome)
        finally:
            meeting.present -= Counter([rank])  # so that no step is taken behind the back of a rank that gave up
        if isinstance(outcome, LossdError):
            raise type(outcome)(*outcome.args)
        return outcome

    async def _work(
        self,
        meeting: _Meeting,
        parameters: Sequence[Parameter],
        tickets: Sequence[pb.Ticket],
        work: Callable[[Sequence[Parameter]], Awaitable[Any]],
    ) -> None:
        """A task of its own, which goes on if its callers leave."""
        changed = [each.value_lock for each in parameters if meeting.rules]
        try:
            with await holding(exclusive=changed + [each.grad_lock for each in parameters]):
                for parameter, ticket in zip(parameters, tickets):
                    parameter.check(ticket)
                meeting.outcome.set_result(await work(parameters))
        except Exception as error:
            failure = as_failure(error)
            meeting.outcome.set_result(type(failure)(*failure.args))  # without frames, which hold the parameters


def _missing(kind: str, parameter: Parameter, seconds: float, ranks: Sequence[int]) -> DeadlineExceeded:
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED])) + (" and others" if len(ranks) > _MOST_RANKS_NAMED else "")
    return DeadlineExceeded(
        f"rank{'s' * (len(ranks) > 1)} {named} did not come to the {kind} of {parameter.name} within {seconds:.3g} s, "
        "or came with other parameters. Nothing was changed."
    )
