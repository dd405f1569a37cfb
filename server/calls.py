"""A call's life on the server, the same whether it came by a unary RPC or on a stream.

check shapes → admit → (the handler receives tensors) → check values → queue → answer → close
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..protos.errors import InvalidArgument, LossdError
from ..protos.framing import LARGE_BYTES
from ..protos.pool import Pool
from ..protos.tensors import Array, Slot
from .admission import Budget
from .batches import as_failure
from .kernels import Backend
from .metrics import Metrics
from .ops.declaration import Arguments
from .plans import Plan, judge
from .scheduler import Job, Scheduler
from .task import Task

_MOST_BYTES_CHECKED_ON_LOOP = 1024**2  # of labels, which take time to check


@dataclass(frozen=True, slots=True)
class Engine:
    """What all calls share."""

    backend: Backend
    scheduler: Scheduler
    budget: Budget
    pool: Pool
    metrics: Metrics

    def allocate(self, slot: Slot) -> Array:
        return (
            np.empty(slot.shape, slot.dtype)
            if slot.nbytes < LARGE_BYTES
            else slot.over(self.pool.take(slot.nbytes)[0])
        )


class Call:
    """Lives on the event loop. `answer` is called once, and whoever gets it calls `close` after replying."""

    def __init__(
        self, engine: Engine, header: bytes, timeout: float | None, answer: Callable[["Call"], None]
    ) -> None:
        self._engine, self._answer = engine, answer
        self._arrived = time.monotonic()
        self._deadline = math.inf if timeout is None else self._arrived + timeout
        self._verdict = judge(header, engine.backend)
        self._reserved = 0
        self._job: Job | None = None
        self._timing = (0.0, 0.0)
        self._checking = self._answered = False
        self.results: list[Array] = []
        self.error: LossdError | None = None

    @property
    def plan(self) -> Plan:
        if isinstance(self._verdict.plan, str):
            raise InvalidArgument(self._verdict.plan)
        return self._verdict.plan

    def admit(self, tensor_bytes: int) -> None:
        """Reserve what the call's tensors take in the way that they travel, and its scratch."""
        nbytes = tensor_bytes + self.plan.scratch_bytes
        self._engine.budget.reserve(nbytes)
        self._reserved = nbytes

    def start(self, inputs: Sequence[Array], results: list[Array], exposed: Sequence[int] = ()) -> None:
        """Compute `results`. `exposed` lists integer inputs that the caller can still write to."""
        self.results = results
        labels = sum(array.nbytes for array in inputs if array.dtype.kind in "iu")
        if labels <= _MOST_BYTES_CHECKED_ON_LOOP:
            self._submit(self._make_task(inputs, exposed))
        else:
            self._checking = True
            checked = asyncio.get_running_loop().run_in_executor(None, self._make_task, inputs, exposed)
            checked.add_done_callback(lambda future: self._submit(future.result()))

    def fail(self, error: Exception) -> None:
        """End the call, as soon as no thread works on it."""
        self.error = self.error or as_failure(error)
        if self._job:
            self._engine.scheduler.cancel(self._job, self.error)
        elif not self._checking:
            self._finish()

    def close(self, *, counted: bool = True) -> None:
        self._engine.budget.release(self._reserved)
        self.results = []
        if counted:
            self._engine.metrics.count(self._verdict.rpc, self._verdict.op, self.error)
        if counted and not self.error:
            self._engine.metrics.time(self._verdict.op, time.monotonic() - self._arrived, *self._timing)

    @np.errstate(all="ignore")
    def _make_task(self, inputs: Sequence[Array], exposed: Sequence[int]) -> Task | LossdError:
        plan = self.plan
        op = plan.signature.op
        try:
            arrays = {slot.name: array for slot, array in zip(plan.inputs, inputs, strict=True)}
            # Kernels index memory with integers, which therefore must not change once they are checked.
            for index in exposed:
                arrays[plan.inputs[index].name] = inputs[index].copy()
            results = {slot.name: array for slot, array in zip(plan.results, self.results, strict=True)}
            return op.task(Arguments(plan.signature.attributes, arrays, results, self._engine.backend))
        except InvalidArgument as error:
            return InvalidArgument(f"{op.name}: {error}")
        except Exception as error:
            return as_failure(error)

    def _submit(self, task: Task | LossdError) -> None:
        self._checking = False
        if isinstance(task, LossdError):
            self.fail(task)
        elif self.error:
            self._finish()
        else:
            self._job = Job(task, self._deadline, self._on_done)
            self._engine.scheduler.submit(self._job)

    def _on_done(self, job: Job) -> None:
        started = job.queued if job.started is None else job.started
        self._timing = started - job.queued, job.ended - started
        self.error, self._job = self.error or job.error, None
        self._finish()

    def _finish(self) -> None:
        if not self._answered:
            self._answered = True
            self._answer(self)
