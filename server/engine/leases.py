"""A call's use of resident parameters: reading them between steps, and adding to their gradients once."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import Conflict
from lossd.server.kernels import Backend, DeviceArray, Launch, Shared
from lossd.server.ops.core.declaration import Arrays
from lossd.server.ops.core.sums import RowSums
from lossd.server.parameters.gradient import Gradient, Growth, check_fits
from lossd.server.parameters.locks import RWLock, holding, holding_now
from lossd.server.parameters.parameter import Parameter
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
    """Making one checks the parameters, before the call's bytes are read. For the event loop, but for `stages`.

    `held` is what the call has of the budget that parameters count against.
    """

    def __init__(self, store: Store, plan: Plan, tickets: Sequence[pb.Ticket]) -> None:
        self._store, self._plan, self._residents, self._tickets = store, plan, plan.residents, tickets
        self.arrays: dict[str, Any] = {}
        # For each ticket, unless the call was sent again and has had its effect; with the openings before it.
        self._writes: list[tuple[Parameter, Gradient, pb.Ticket, int]] = []
        self._made_dense: list[Gradient] = []
        self._growth: Growth | None = None
        self._locks = contextlib.ExitStack()
        self._find()

    def _find(self) -> list[Parameter]:
        store, residents = self._store, self._residents
        found = list(map(store.own.get, residents.names))
        specs = [each.spec for each in found if each and not each.is_restored]
        if specs == residents.specs:
            residents.specs[:] = specs  # which from now on are equal at a glance
            return found  # type: ignore[return-value]
        signature = self._plan.signature
        checked = [store.find_as_seen(each) for each in signature.residents.values()]
        for name, parameter in zip(signature.residents, checked, strict=True):
            if parameter.spec != signature.inputs[name]:
                raise Conflict(f"{name} was {signature.inputs[name]}, but {parameter.name} is now {parameter.spec}.")
        return checked

    def try_acquire(self) -> bool:
        """`acquire`, if that takes no waiting."""
        found = self._find()
        if self._needing_copies(found) or self._needing_dense(found):
            return False
        locks = holding_now(shared=[each.value_lock for each in found], exclusive=self._grad_locks(found))
        if locks is None:
            return False
        self._locks.enter_context(locks)
        self._take(found)
        return True

    async def acquire(self, held: int) -> None:
        found, storage = await lock_current(self._find, self._locks), self._store.storage
        self._locks.enter_context(await holding(exclusive=self._grad_locks(found)))
        self._take(found)
        for place in self._needing_copies(found):
            value = found[place].value
            self.arrays[self._residents.inputs[place]] = (await storage.read(value)).reshape(value.shape)
        for parameter in dict.fromkeys(self._needing_dense(found)) if self._writes else ():
            value, gradient, what = parameter.value, parameter.gradient, f"the dense gradient of {parameter.name}"
            assert gradient
            check_fits(self._store.budget, value.nbytes, held, what)
            self._made_dense.append(gradient)
            gradient.charge(value.nbytes, what)
            gradient.dense = await storage.full(value.shape, value.dtype)

    def _needing_copies(self, found: list[Parameter]) -> list[int]:
        return [place for place in self._residents.read_by_host if not isinstance(found[place].value, np.ndarray)]

    def _needing_dense(self, found: list[Parameter]) -> list[Parameter]:
        wanting = map(found.__getitem__, self._residents.dense)
        return [each for each in wanting if each.gradient and each.gradient.dense is None]

    def _grad_locks(self, found: list[Parameter]) -> list[RWLock]:
        return [found[place].grad_lock for place in self._residents.ticketed]

    def _take(self, found: list[Parameter]) -> None:
        self._found = found
        self.arrays = dict(zip(self._residents.inputs, [each.value for each in found], strict=True))
        writes = []
        for place, ticket in zip(self._residents.ticketed, self._tickets, strict=True):
            parameter = found[place]
            if parameter.has_applied(ticket):
                return
            gradient, now = parameter.check(ticket), parameter.round
            if now.is_void:
                parameter.check_whole()
            if now.is_synced:
                raise Conflict(
                    f"the gradient of {parameter.name} has been measured, so take or skip the step before adding to it."
                )
            writes.append((parameter, gradient, ticket, gradient.openings))
        self._writes = writes

    def parameters(self) -> dict[str, Parameter]:
        """By the name of their input, while it holds them."""
        return dict(zip(self._residents.inputs, self._found, strict=True))

    def stages(self, inputs: Arrays, results: Mapping[str, Any]) -> Stages:
        return self._adding(inputs) if self._tickets else self._plan.program.stages(inputs, results)

    def _adding(self, inputs: Arrays) -> Stages:
        if not self._writes:
            return
        sums: dict[str, Any] = {}
        by_rows: dict[RowSums, Gradient] = {}
        returned = []
        for result, number, is_held_whole, is_looked_up in self._residents.gradients:
            parameter, gradient, ticket, _ = self._writes[number]
            if is_looked_up:
                sums[result] = rows = gradient.of_rank(ticket.rank, parameter.value)
                by_rows[rows] = gradient
            elif is_held_whole:
                sums[result] = gradient
            else:
                sums[result] = terms = np.empty(parameter.value.shape, parameter.value.dtype)
                returned.append((terms, gradient))
        stages = self._plan.program.stages(inputs, sums)
        first = next(stages, None)
        if growth := Growth(by_rows):
            self._growth = growth
            yield growth.stage(self._store.storage.backend)
        for gradient in by_rows.values():
            gradient.openings += 1
        if first:
            yield first
        yield from stages
        for each in returned:
            yield _adding(*each)

    def make_room(self, held: int) -> None:
        """Between the check of the values and the first stage: raises unless the gradients can take the call's rows."""
        if self._growth:
            self._growth.charge(self._store.budget, held)

    def release(self, *, succeeded: bool) -> None:
        for parameter, gradient, ticket, before in self._writes:
            if succeeded:
                parameter.enrol(ticket)
                parameter.round.writes.add((ticket.rank, ticket.sequence))
            elif gradient.openings > before:
                parameter.round.is_void = True
        for gradient in self._made_dense:
            gradient.dense = gradient.dense if succeeded or gradient.is_dense else None
            gradient.settle()
        if self._growth:
            self._growth.settle()
        self._locks.close()
        self.arrays, self._writes, self._made_dense, self._growth = {}, [], [], None
