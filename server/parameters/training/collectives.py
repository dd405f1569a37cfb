"""A call that all ranks make together: each waits for the others, and then the work is done once."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Sequence
from typing import Any, NamedTuple

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import Cancelled, Conflict, DeadlineExceeded, InvalidArgument, LossdError
from lossd.server.parameters.locks import RWLock, holding, holding_now
from lossd.server.parameters.parameter import Name
from lossd.server.parameters.store import Store
from lossd.server.telemetry.failures import as_failure

from .barrier import Barrier

type Terms = Sequence[Any]  # a Rule or a Scaling for each parameter, or none. The ranks must agree on them.

_MOST_RANKS_NAMED = 16


class Work(NamedTuple):
    """Both get each rank's terms, the lowest rank's first."""

    run: Callable[[list[Terms]], Awaitable[Any]]
    locks: Callable[[list[Terms]], list[RWLock]] = lambda terms: []  # that it needs beside those of the gradients


class _Collective:
    """Until it has begun, any rank can stop it by leaving. From then on it runs to its end, and answers again."""

    def __init__(self, world_size: int) -> None:
        self.has_begun = False
        self.barrier: Barrier[asyncio.Future[None]] = Barrier(world_size)  # a call's future ends its wait
        self.terms: dict[int, Terms] = {}  # of the ranks that wait, or with which it began
        self.writers: set[tuple[int, ...]] = set()  # each rank that came, with those of its tickets
        self.work: asyncio.Future[None] | None = None
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()  # a result or a LossdError

    def has_failed(self) -> bool:
        return self.outcome.done() and isinstance(self.outcome.result(), LossdError)

    def agrees(self, terms: Terms) -> bool:
        others = next(iter(self.terms.values()), terms)
        return others is terms or (
            len(terms) == len(others) and all(one.agrees(other) for one, other in zip(terms, others, strict=True))
        )

    async def result(self) -> Any:
        if isinstance(outcome := await asyncio.shield(self.outcome), LossdError):
            raise type(outcome)(*outcome.args)
        return outcome


class Request:
    """One rank's tickets, and the collective that they lead to. `variant` tells apart those of one kind."""

    def __init__(self, store: Store, kind: str, tickets: Sequence[pb.Ticket], variant: Hashable = None) -> None:
        self.kind, self.tickets = kind, (tickets := tickets[:])
        names: list[Any] = [((name := ticket.parameter).run, name.name) for ticket in tickets]
        self.parameters = parameters = [store.own.get(name) or store.find(Name(*name)) for name in names]
        if len(set(parameters)) < len(parameters) or len({(each.rank, each.world_size) for each in tickets}) != 1:
            raise InvalidArgument(f"{kind} needs one or more different parameters, all with one rank and world_size.")
        first, lead = tickets[0], parameters[0]
        self.rank, self.world_size, self.id = first.rank, first.world_size, (first.rank, first.sequence)
        self.writers = self.rank, *[ticket.writer for ticket in tickets]
        # Other ranks may be a round ahead of one that lost its answer.
        self.round = lead.last_round if first.round == lead.last_round.number else lead.round
        scalings = 0 if kind == "Step" else sum(each.round.scalings for each in parameters)
        if kind == "Scale":  # one that is sent again must not count as the next
            scalings = self.round.scalings_before.setdefault(self.id, scalings)
        rounds = [(each.incarnation, each.round) for each in tickets]
        self._key: Hashable = kind, variant, self.world_size, scalings, *rounds

    @property
    def key(self) -> Hashable:
        return self._key, self.round.attempts if self.kind == "Step" else 0

    def collective(self) -> _Collective | None:
        found: _Collective | None = self.round.collectives.get(self.key)
        return None if found is None or found.has_failed() else found

    def begun(self) -> _Collective | None:
        """The collective, if it has begun with this rank in it."""
        found = self.collective()
        return found if found and found.has_begun and self.writers in found.writers else None

    def joined(self) -> set[int]:
        """The ranks that it does not wait for."""
        return set.intersection(*[each.joins.ranks for each in self.parameters])

    def check(self) -> None:
        for parameter, ticket in zip(self.parameters, self.tickets, strict=True):
            parameter.check(ticket)

    def enrol(self) -> None:
        self.check()
        for parameter, ticket in zip(self.parameters, self.tickets, strict=True):
            parameter.enrol(ticket)


class Collectives:
    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], tuple[_Collective, Request, Work]] = {}  # by call
        self._working: set[asyncio.Future[Any]] = set()

    async def meet(self, request: Request, terms: Terms, patience: float, work: Work) -> Any:
        """The result of one rank's `work`."""
        if request.id in request.round.withdrawn:
            raise _withdrawn()
        if not (collective := request.begun()):
            request.enrol()
            collective = request.collective() or _Collective(request.world_size)
            request.round.collectives[request.key] = collective
        if not collective.agrees(terms):
            if collective.has_begun:
                raise _disagreement(request)
            collective.outcome.set_result(_disagreement(request))
        if not collective.has_begun:
            collective.terms[request.rank] = terms
            await self._wait_to_begin(collective, request, patience, work)
        return await collective.result()

    async def settle(self, request: Request) -> Any:
        """The result of a call if it has begun and succeeds. Otherwise None, and the call is withdrawn."""
        if collective := request.begun():
            await asyncio.wait([collective.outcome])
            if not collective.has_failed():
                return collective.outcome.result()
        request.check()
        request.round.withdrawn.add(request.id)  # in case it is still on its way
        if collective := request.collective():
            for call in collective.barrier.calls_of(request.rank):
                self._leave(call)
                call.set_result(None)
        return None

    def reconsider(self) -> None:
        """For when ranks have joined or rejoined."""
        for waiting in self._waiting.values():
            self._start_or_stop(*waiting)

    def start[Result](self, work: Coroutine[Any, Any, Result]) -> asyncio.Future[Result]:
        """Work that goes on if its callers leave, and that `finish` waits for."""
        if not (task := asyncio.Task(work, loop=asyncio.get_running_loop(), eager_start=True)).done():
            self._working.add(task)
            task.add_done_callback(self._working.discard)
        return task

    async def finish(self) -> None:
        """Wait for the work that has begun."""
        await asyncio.gather(*self._working, return_exceptions=True)

    async def _wait_to_begin(self, collective: _Collective, request: Request, patience: float, work: Work) -> None:
        call = asyncio.get_running_loop().create_future()
        collective.barrier.arrive(request.rank, call)
        collective.writers.add(request.writers)
        self._waiting[call] = collective, request, work
        self._start_or_stop(collective, request, work)
        self._reconsider_syncs()
        try:
            if collective.has_begun:
                return
            ends = [collective.outcome, call]
            await asyncio.wait(ends, timeout=patience if patience > 0 else None, return_when=asyncio.FIRST_COMPLETED)
            if call.done():
                raise _withdrawn()
            if not collective.has_begun and not collective.outcome.done():
                raise _late(request, patience, collective.barrier, self._excused(request))
        finally:
            self._leave(call)

    def _leave(self, call: asyncio.Future[None]) -> None:
        if waiting := self._waiting.pop(call, None):
            collective, request, _ = waiting
            collective.barrier.leave(request.rank, call)
            if not collective.has_begun and not collective.barrier.calls_of(request.rank):
                del collective.terms[request.rank]
            self._start_or_stop(*waiting)

    def _reconsider_syncs(self) -> None:
        for waiting in [each for each in self._waiting.values() if each[1].kind == "Sync"]:
            self._start_or_stop(*waiting)

    def _excused(self, request: Request) -> set[int]:
        """A rank that waits in the step has added all of its terms, so one rank alone may measure, as for a log."""
        if request.kind != "Sync" or request.world_size == 1:
            return request.joined()
        stepping = [each for _, each, _ in self._waiting.values() if each.kind == "Step"]
        ranks = [{each.rank for each in stepping if parameter in each.parameters} for parameter in request.parameters]
        return request.joined() | set.intersection(*ranks)

    def _start_or_stop(self, collective: _Collective, request: Request, work: Work) -> None:
        if collective.has_begun:
            return
        is_full = collective.barrier.is_full(self._excused(request))
        if is_full and not collective.work:
            collective.work = self.start(_work(collective, request, work))
        elif collective.work and not is_full:
            collective.work.cancel()
            collective.work = None


async def _work(collective: _Collective, request: Request, work: Work) -> None:
    """A task of its own, which once it has begun goes on if its callers leave."""
    terms = [collective.terms[rank] for rank in collective.barrier.waiting()]
    locks = [*work.locks(terms), *[each.grad_lock for each in request.parameters]]
    with holding_now(shared=(), exclusive=locks) or await holding(exclusive=locks):
        if collective.outcome.done():
            return
        collective.has_begun = True
        try:
            request.check()
            collective.outcome.set_result(await work.run(terms))
        except Exception as error:
            failure = as_failure(error)
            collective.outcome.set_result(type(failure)(*failure.args))  # without frames, which hold parameters


def _withdrawn() -> Cancelled:
    return Cancelled("the step was withdrawn. Nothing was changed.")


def _disagreement(request: Request) -> Conflict:
    name = request.parameters[0].name
    if request.kind == "Scale":
        return Conflict(f"the ranks disagree on the factor or the bounds for the gradient of {name}.")
    return Conflict(f"the ranks disagree on the step of {name}: on whether to skip it, or on its options.")


def _late(request: Request, seconds: float, barrier: Barrier[Any], excused: set[int]) -> DeadlineExceeded:
    subject = f"the {request.kind} of {request.parameters[0].name}"
    if not (ranks := barrier.missing(excused)):
        return DeadlineExceeded(
            f"{subject} waited {seconds:.3g} s for other calls on its parameters, such as a get or a save. "
            "Nothing was changed."
        )
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED])) + (" and others" if len(ranks) > _MOST_RANKS_NAMED else "")
    who = f"rank{'s' * (len(ranks) > 1)} {named}"
    if barrier.has_come(ranks[0]):
        return DeadlineExceeded(
            f"{who} did not come back to {subject} within {seconds:.3g} s, having given up on it before. Nothing was "
            "changed. Call again on every rank, with a longer timeout."
        )
    return DeadlineExceeded(
        f"{who} did not come to {subject} within {seconds:.3g} s, or came with other parameters. Nothing was changed. "
        "If ranks have unequal numbers of batches, give PyTorch's Join a remote.joinable, or call client.join."
    )
