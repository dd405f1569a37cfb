"""A call's life on the server, the same whether it came by a unary RPC or on a stream.

check shapes → admit → (the handler receives tensors) → check values → queue → answer → close
"""

import abc
import asyncio
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lossd.protos.errors import InvalidArgument, LossdError
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.pool import Block, Pool
from lossd.protos.tensors import Array, Slot, Spec
from lossd.server.kernels import Backend
from lossd.server.memory.budget import Budget
from lossd.server.memory.pages import PageCache
from lossd.server.memory.quotas import CallerQuota
from lossd.server.parameters.store import Store
from lossd.server.scheduling.scheduler import Job, Scheduler
from lossd.server.scheduling.task import Stage, Stages
from lossd.server.telemetry.failures import as_failure
from lossd.server.telemetry.logs import log_request
from lossd.server.telemetry.metrics import Metrics

from .leases import Lease
from .plans import CheckedHeader, Plan, check_header

_MOST_BYTES_CHECKED_ON_LOOP = 1024**2  # such as labels, which take time to check


@dataclass(frozen=True, slots=True)
class Engine:
    """What all calls share."""

    backend: Backend
    scheduler: Scheduler
    budget: Budget | CallerQuota
    pool: Pool[Block]
    pages: PageCache
    metrics: Metrics
    device_budget: Budget | None
    store: Store

    def allocate(self, slot: Slot) -> Array:
        if slot.nbytes < LARGE_BYTES:
            return np.empty(slot.shape, slot.dtype)
        lent, block = self.pool.take(slot.nbytes)
        self.pages.track(block.memory, lent)
        return slot.over(lent)


class Call(abc.ABC):
    """Lives on the event loop. Tensors are listed in the order of its plan."""

    results: dict[str, Array]
    error: LossdError | None = None
    counted = True  # in the metrics
    copies = 1  # of each tensor that the way it travels makes
    _reserved = _reserved_on_device = 0
    _header = CheckedHeader("Stream", "unknown", "")  # until its header has one
    _job: Job | None = None
    _lease: Lease | None = None
    _preparing: asyncio.Task[None] | None = None
    _queue_seconds = _compute_seconds = 0.0
    _answered = False
    _must_end = False  # because it may have begun to add to a gradient

    def __init__(self, engine: Engine, timeout: float | None) -> None:
        self._engine = engine
        self._arrived = time.monotonic()
        self._deadline = math.inf if timeout is None else self._arrived + timeout

    @abc.abstractmethod
    def answer(self) -> None:
        """Called once, with `error` or `results` set. Send the reply, and then call `close`."""

    def check(self, header: bytes) -> Plan:
        """The header's plan, which `plan` then holds. Raises if there is none, or no parameter that it names."""
        self._header, tickets = check_header(header, self._engine.backend)
        if isinstance(self._header.plan, str):
            raise InvalidArgument(self._header.plan)
        self.plan = self._header.plan
        if self.plan.signature.residents:
            self._lease = Lease(self._engine.store, self.plan, tickets)
        return self.plan

    def admit(self, tensor_bytes: int) -> None:
        """Reserve memory for tensors, and the first time for the call's scratch too."""
        nbytes = self.copies * tensor_bytes + (self._reserved or self.plan.scratch_bytes)
        self._engine.budget.reserve(nbytes, self._reserved)
        self._reserved = nbytes
        if device_budget := self._engine.device_budget:
            device_budget.reserve(self.plan.device_bytes, self._reserved_on_device)
            self._reserved_on_device = self.plan.device_bytes

    def start(self, inputs: list[Array], results: list[Array], exposed: Sequence[int] = ()) -> None:
        """Compute `results`. `exposed` lists integer inputs that the caller can still write to."""
        self._engine.budget.reclaim()
        self.results = {slot.name: array for slot, array in zip(self.plan.results, results)}
        if self._lease or self.plan.checked_bytes > _MOST_BYTES_CHECKED_ON_LOOP:
            self._preparing = asyncio.create_task(self._prepare(inputs, exposed))
        else:
            self._submit(self._check_values(inputs, exposed))
        if self.plan.signature.accumulated:
            self._must_end, self._deadline = True, math.inf

    def fail(self, error: Exception) -> None:
        """End the call, as soon as no thread works on it."""
        if self._must_end:
            return
        self.error = self.error or as_failure(error)
        if self._job:
            self._engine.scheduler.cancel(self._job, self.error)
        elif not self._preparing:
            self._answer_once()

    def log(self, request_id: str, peer: str) -> None:
        """Call this before an error is sent, which then carries the id."""
        seconds = round(time.monotonic() - self._arrived, 6)
        log_request(request_id, self.error, rpc=self._header.rpc, op=self._header.op, peer=peer, seconds=seconds)

    def close(self) -> None:
        metrics, checked = self._engine.metrics, self._header
        self._engine.budget.release(self._reserved)
        if device_budget := self._engine.device_budget:
            device_budget.release(self._reserved_on_device)
        self.results = {}
        if self.counted:
            metrics.count(checked.rpc, checked.op, self.error)
        if self.counted and not self.error:
            metrics.time(checked.op, time.monotonic() - self._arrived, self._queue_seconds, self._compute_seconds)

    async def _prepare(self, inputs: list[Array], exposed: Sequence[int]) -> None:
        try:
            if self._lease:
                await self._lease.acquire()
        except Exception as error:
            self._submit(as_failure(error))
            return
        if self.plan.checked_bytes > _MOST_BYTES_CHECKED_ON_LOOP:
            self._submit(await asyncio.to_thread(self._check_values, inputs, exposed))
        else:
            self._submit(self._check_values(inputs, exposed))

    def _check_values(self, inputs: list[Array], exposed: Sequence[int]) -> tuple[Stage | None, Stages] | LossdError:
        """The first stage, and those that follow it."""
        plan = self.plan
        try:
            arrays = {slot.name: array for slot, array in zip(plan.inputs, inputs)}
            arrays.update(plan.omitted)
            # Kernels index memory with integers, which therefore must not change once they are checked.
            for index in exposed:
                arrays[plan.inputs[index].name] = inputs[index].copy()
            stages = (self._lease or plan.program).stages(arrays, self.results)
            return next(stages, None), stages
        except InvalidArgument as error:
            return InvalidArgument(f"{plan.signature.op.name}: {error}")
        except Exception as error:
            return as_failure(error)

    def _submit(self, checked: tuple[Stage | None, Stages] | LossdError) -> None:
        self._preparing = None
        if isinstance(checked, LossdError):
            self.error = self.error or checked
            self._answer_once()
            return
        first, rest = checked
        if first and first.late_results and not self.error:
            self._add_results(first.late_results)
        if self.error:
            self._answer_once()
        else:
            self._job = Job(itertools.chain([first] if first else [], rest), self._deadline, self._on_done)
            self._engine.scheduler.submit(self._job)

    def _add_results(self, specs: Mapping[str, Spec]) -> None:
        try:
            slots = [Slot.of(name, spec) for name, spec in specs.items()]
            self.admit(sum(slot.nbytes for slot in slots))
            self.plan = self.plan.extended(slots)
            self.results |= {slot.name: self._engine.allocate(slot) for slot in slots}
            self._engine.budget.reclaim()
        except Exception as error:
            self.error = as_failure(error)

    def _on_done(self, job: Job) -> None:
        self._queue_seconds, self._compute_seconds = job.started - job.queued, job.ended - job.started
        self.error, self._job = self.error or job.error, None
        self._answer_once()

    def _answer_once(self) -> None:
        if not self._answered:
            self._answered = True
            if self._lease:
                self._lease.release(succeeded=not self.error)
            self.answer()
