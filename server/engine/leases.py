"""A call's use of resident parameters: reading them between steps, and adding to their gradients once."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import Conflict
from lossd.server.kernels import Backend, DeviceArray, Launch, Shared
from lossd.server.ops.core.declaration import Arrays, gradient_of
from lossd.server.parameters.locks import RWLock, holding, holding_now
from lossd.server.parameters.parameter import Gradient, Name, Parameter
from lossd.server.parameters.storage import chunks
from lossd.server.parameters.store import Store, lock_current
from lossd.server.scheduling.task import Stage, Stages

from .plans import Plan


def _add(backend: Backend, options: None, terms: DeviceArray, total: DeviceArray) -> None:
    total += terms


def _adding(terms: np.ndarray, gradient: Gradient) -> Stage:
    flat, total, parts = terms.reshape(-1), gradient.open().reshape(-1), chunks(terms)

    def launch(index: int) -> Launch:
        return Launch(
            _add, None, {"terms": flat[parts[index]]}, {}, {"total": Shared(total[parts[index]])}, 0, joins=False
        )

    return Stage(len(parts), flat[parts[0]].nbytes if parts else 0, launch)


class Lease:
    """Making one checks the parameters, before the call's bytes are read. For the event loop, but for `stages`."""

    def __init__(self, store: Store, plan: Plan, tickets: Sequence[pb.Ticket]) -> None:
        self._store, self._plan, self._given = store, plan, {Name.of(each.parameter): each for each in tickets}
        self._parameters: dict[str, Parameter] = {}  # by input
        self._tickets: dict[Parameter, pb.Ticket] = {}
        self._arrays: dict[str, Any] = {}
        self._openings: dict[Parameter, int] = {}  # of the gradients that it adds to, before it did
        self._locks = contextlib.ExitStack()
        self._find()

    def _find(self) -> list[Parameter]:
        signature = self._plan.signature
        found = [self._store.find_as_seen(each) for each in signature.residents.values()]
        for name, parameter in zip(signature.residents, found, strict=True):
            if parameter.spec != signature.inputs[name]:
                raise Conflict(f"{name} was {signature.inputs[name]}, but {parameter.name} is now {parameter.spec}.")
        return found

    def try_acquire(self) -> bool:
        """`acquire`, if that takes no waiting."""
        found = self._find()
        if any(self._needs_a_copy(*each) for each in zip(self._plan.signature.residents, found, strict=True)):
            return False
        locks = holding_now(shared=[each.value_lock for each in found], exclusive=self._take(found))
        if locks is None:
            self._parameters, self._tickets, self._arrays = {}, {}, {}  # which may be replaced meanwhile
            return False
        self._locks.enter_context(locks)
        self._check_tickets()
        return True

    async def acquire(self) -> None:
        grad_locks = self._take(await lock_current(self._find, self._locks))
        self._locks.enter_context(await holding(exclusive=grad_locks))
        self._check_tickets()
        for name, parameter in self._parameters.items():
            if self._needs_a_copy(name, parameter):
                self._arrays[name] = (await self._store.storage.read(parameter.value)).reshape(parameter.value.shape)

    def _needs_a_copy(self, name: str, parameter: Parameter) -> bool:
        return name not in self._plan.held_whole and not isinstance(parameter.value, np.ndarray)

    def _take(self, found: list[Parameter]) -> list[RWLock]:
        """Returns the locks of the gradients that it adds to."""
        residents = self._plan.signature.residents
        self._parameters = dict(zip(residents, found, strict=True))
        self._arrays = {name: parameter.value for name, parameter in self._parameters.items()}
        self._tickets = {
            self._parameters[name]: self._given[Name.of(residents[name])] for name in self._plan.signature.accumulated
        }
        return [parameter.grad_lock for parameter in self._tickets]

    def _check_tickets(self) -> None:
        for parameter, ticket in self._tickets.items():
            gradient = parameter.check(ticket)
            parameter.check_whole()
            if (ticket.rank, ticket.sequence) in parameter.round.writes:
                continue
            if parameter.round.is_synced:
                raise Conflict(
                    f"the gradient of {parameter.name} has been measured, so take or skip the step before adding to it."
                )
            self._openings[parameter] = gradient.openings

    def stages(self, inputs: Arrays, results: Mapping[str, Any]) -> Stages:
        program, inputs = self._plan.program, {**inputs, **self._arrays}
        if not self._tickets:
            yield from program.stages(inputs, results)
            return
        if len(self._openings) < len(self._tickets):  # it was sent again, and has had its effect
            return
        sums: dict[str, Any] = {}
        returned = []
        for name in self._plan.signature.accumulated:
            parameter = self._parameters[name]
            sums[gradient_of(name)] = gradient = parameter.check(self._tickets[parameter])
            if name not in self._plan.held_whole:
                sums[gradient_of(name)] = terms = np.empty(parameter.value.shape, parameter.value.dtype)
                returned.append((terms, gradient))
        yield from program.stages(inputs, sums)
        for each in returned:
            yield _adding(*each)

    def release(self, *, succeeded: bool) -> None:
        for parameter, before in self._openings.items():
            ticket = self._tickets[parameter]
            if succeeded:
                parameter.enrol(ticket)
                parameter.round.writes.add((ticket.rank, ticket.sequence))
            elif parameter.gradient and parameter.gradient.openings > before:
                parameter.round.is_void = True
        self._locks.close()
        self._parameters, self._tickets, self._arrays, self._openings = {}, {}, {}, {}
