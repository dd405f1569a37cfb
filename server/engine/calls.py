"""A call of an op, from its header to its answer."""

import asyncio
import bisect
import enum
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lossd.protos.errors import InvalidArgument, LossdError
from lossd.protos.tensors import Array, Slot, Spec
from lossd.server.memory.budget import Budget
from lossd.server.memory.host import HostMemory
from lossd.server.memory.quotas import CallerQuota
from lossd.server.ops.core.declaration import GRAD_OUTPUT
from lossd.server.ops.core.saved import SAVED
from lossd.server.parameters.store import Store
from lossd.server.scheduling.scheduler import Job, Scheduler
from lossd.server.scheduling.task import Stage, Stages
from lossd.server.telemetry.failures import as_failure
from lossd.server.telemetry.logs import log_request
from lossd.server.telemetry.metrics import Metrics

from .leases import Lease
from .plans import CheckedHeader, Plan, PlanCache
from .saving import Saver

_MOST_BYTES_CHECKED_ON_LOOP = 1024**2  # such as labels, which take time to check

_Checked = tuple[Stage | None, Stages] | LossdError  # a first stage and the rest, or why there are none


class Resources(NamedTuple):
    """What an engine's calls share."""

    loop: asyncio.AbstractEventLoop
    plans: PlanCache
    memory: HostMemory
    device_budget: Budget | None
    scheduler: Scheduler
    store: Store
    metrics: Metrics


class State(enum.Enum):
    OPEN = enum.auto()  # its owner checks it, admits it and receives its tensors
    PREPARING = enum.auto()  # it waits for its parameters' locks, or a thread checks its values
    RUNNING = enum.auto()  # the scheduler has it
    ANSWERED = enum.auto()  # its owner sends the reply, and then closes it


class Call:
    """Its owner calls `check`, `admit` and `start`, or `fail` at any point, all on the event loop.

    `on_answer` is then called once, when `error` or `results` is set and no thread uses the tensors.
    Tensors are listed in the order of its plan.
    """

    plan: Plan
    results: dict[str, Array]
    error: LossdError | None = None
    copies = 1  # of each tensor that the way it travels makes
    _state = State.OPEN
    _header = CheckedHeader("Stream", "unknown", "")  # until it is checked
    _lease: Lease | None = None
    _saver: Saver | None = None
    _missing_bytes = 0  # of the streamed input
    _reserved = _reserved_on_device = 0
    _rows_looked_up = 0
    _queue_seconds = _compute_seconds = 0.0

    def __init__(
        self,
        resources: Resources,
        quota: Budget | CallerQuota,
        timeout: float | None,
        on_answer: Callable[["Call"], None],
    ) -> None:
        self._resources, self._quota, self._on_answer = resources, quota, on_answer
        self._arrived = time.monotonic()
        self._deadline = math.inf if timeout is None else self._arrived + timeout

    def check(self, header: bytes) -> Plan:
        """The header's plan. Raises if there is none, or no parameter that it names."""
        self._header, tickets = self._resources.plans.check(header)
        if isinstance(plan := self._header.plan, str):
            raise InvalidArgument(plan)
        self.plan = plan
        if plan.signature.residents:
            self._lease = Lease(self._resources.store, plan, tickets)
        return plan

    def admit(self, tensor_bytes: int) -> None:
        """Reserve memory for tensors, and the first time for the call's scratch too."""
        nbytes = self.copies * tensor_bytes + (self._reserved or self.plan.scratch_bytes)
        self._quota.reserve(nbytes, self._reserved)
        self._reserved = nbytes
        if device_budget := self._resources.device_budget:
            device_budget.reserve(self.plan.device_bytes, self._reserved_on_device)
            self._reserved_on_device = self.plan.device_bytes
            device_budget.reclaim()

    def start(self, inputs: list[Array], results: list[Array], exposed: Sequence[int] = ()) -> None:
        """Compute `results`. `exposed` lists integer inputs that the caller can still write to.

        The owner then has the scheduler dispatch, once it has started all the calls that might share a batch.
        """
        plan, lease = self.plan, self._lease
        copies = {index: self._resources.memory.allocate(plan.inputs[index]) for index in exposed}
        self._resources.memory.budget.reclaim()
        self.results = dict(zip(plan.result_names, results))  # noqa: B905
        if plan.checked_bytes <= _MOST_BYTES_CHECKED_ON_LOOP and (not lease or lease.try_acquire()):
            self._submit(self._check_values(inputs, copies))
        else:
            self._state = State.PREPARING
            self._preparing = self._resources.loop.create_task(self._prepare(inputs, copies))

    def expect(self, missing_bytes: int) -> None:
        """So many of the streamed input's last bytes have yet to arrive. Say so before `start`, and then until 0."""
        self._missing_bytes = missing_bytes
        if self._state is State.RUNNING and self._job.withheld:
            stage, slices = self._job.stage, self._job.stage.slices
            if missing_bytes:
                assert stage.prefix_bytes
                assert self.plan.streamed_input is not None
                arrived = self.plan.inputs[self.plan.streamed_input].nbytes - missing_bytes
                slices = bisect.bisect(range(slices - 1), arrived, key=stage.prefix_bytes)  # the last waits for all
            self._resources.scheduler.release(self._job, slices)

    def fail(self, error: Exception) -> None:
        """End the call, as soon as no thread works on it. One that has begun to add to a gradient goes on."""
        if self._state is State.ANSWERED or (self._state is not State.OPEN and self.plan.signature.accumulated):
            return
        self.error = self.error or as_failure(error)
        if self._state is State.RUNNING:
            self._resources.scheduler.cancel(self._job, self.error)
        elif self._state is State.OPEN:
            self._answer()

    def named_results(self) -> dict[str, Array]:
        """Under the caller's names for them."""
        names = self.plan.signature.results.names
        return {names[name]: array for name, array in self.results.items()}

    def log(self, request_id: str, peer: str) -> None:
        """Call this before an error is sent, which then carries the id."""
        seconds = round(time.monotonic() - self._arrived, 6)
        log_request(request_id, self.error, rpc=self._header.rpc, op=self._header.op, peer=peer, seconds=seconds)

    def close(self, *, is_counted: bool = True) -> None:
        """Give its memory back."""
        metrics, header = self._resources.metrics, self._header
        self._quota.release(self._reserved)
        if device_budget := self._resources.device_budget:
            device_budget.release(self._reserved_on_device)
        self.results = {}
        if is_counted:
            metrics.count(header.rpc, header.op, self.error)
        if is_counted and not self.error:
            metrics.time(header.op, time.monotonic() - self._arrived, self._queue_seconds, self._compute_seconds)
            metrics.rows_looked_up += self._rows_looked_up

    async def _prepare(self, inputs: list[Array], copies: dict[int, Array]) -> None:
        try:
            if self._lease:
                await self._lease.acquire(self._held_beside_parameters())
        except Exception as error:
            self._submit(as_failure(error))
            return
        if self.plan.checked_bytes > _MOST_BYTES_CHECKED_ON_LOOP:
            self._submit(await asyncio.to_thread(self._check_values, inputs, copies))
        else:
            self._submit(self._check_values(inputs, copies))
        self._resources.scheduler.dispatch_soon()

    @np.errstate(all="ignore")  # NaN and inf are results
    def _check_values(self, inputs: list[Array], copies: dict[int, Array]) -> _Checked:
        plan = self.plan
        try:
            arrays = dict(zip(plan.input_names, inputs))  # noqa: B905
            arrays.update(plan.omitted)
            if self._lease:
                arrays.update(self._lease.arrays)
            # Kernels index memory with integers, which therefore must not change once they are checked.
            for index, copy in copies.items():
                copy[...] = inputs[index]
                arrays[plan.input_names[index]] = copy
            if saving := plan.program.saves:
                residents = self._lease.parameters() if self._lease else {}
                self._saver = Saver(self._resources.store, plan.signature.op.name, saving, arrays, residents)
                arrays[SAVED] = self._saver.saved  # type: ignore[assignment]
            stages = (self._lease or plan.program).stages(arrays, self.results)
            first, count_rows = next(stages, None), plan.signature.op.rows_looked_up
            if count_rows and GRAD_OUTPUT not in arrays:
                self._rows_looked_up = count_rows(arrays)
            return first, stages
        except InvalidArgument as error:
            return InvalidArgument(f"{plan.signature.op.name}: {error}")
        except Exception as error:
            return as_failure(error)

    def _submit(self, checked: _Checked) -> None:
        if isinstance(checked, LossdError):
            self.error = self.error or checked
            return self._answer()
        first, rest = checked
        if first and first.late_results and not self.error:
            self._add_results(first.late_results)
        if self._lease and not self.error:
            self._make_room(self._lease)
        if self.error or not first:
            return self._answer()
        deadline = math.inf if self.plan.signature.accumulated else self._deadline
        before = self._saver.provide(self._resources.memory) if self._saver else []
        self._state, self._job = State.RUNNING, Job(itertools.chain(before, [first], rest), deadline, self._on_done)
        self._job.withheld = first.slices if self._missing_bytes else 0
        self._resources.scheduler.submit(self._job)
        return self.expect(self._missing_bytes) if self._missing_bytes else None

    def _held_beside_parameters(self) -> int:
        return self._reserved_on_device if self._resources.device_budget else self._reserved

    def _make_room(self, lease: Lease) -> None:
        try:
            lease.make_room(self._held_beside_parameters())
        except LossdError as error:
            self.error = error

    def _add_results(self, specs: Mapping[str, Spec]) -> None:
        memory = self._resources.memory
        try:
            slots = [Slot.of(name, spec) for name, spec in specs.items()]
            self.admit(sum(slot.nbytes for slot in slots))
            self.plan = self.plan.extended(slots)
            self.results |= {slot.name: memory.allocate(slot) for slot in slots}
            memory.budget.reclaim()
        except Exception as error:
            self.error = as_failure(error)

    def _on_done(self, job: Job) -> None:
        self._queue_seconds, self._compute_seconds = job.started - job.queued, job.ended - job.started
        self.error = self.error or job.error
        del self._job  # which holds the tensors
        self._answer()

    def _answer(self) -> None:
        self._state, on_answer = State.ANSWERED, self._on_answer
        del self._on_answer  # which holds this call's owner
        if self._saver:
            self._saver.release(self._resources.loop, succeeded=not self.error)
        if self._lease:
            self._lease.release(succeeded=not self.error)
        on_answer(self)
