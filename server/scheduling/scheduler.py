"""Feeds the back end: take a batch from the queue, run it, deliver what it completes."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lossd.protos.errors import DeadlineExceeded, LossdError
from lossd.server.kernels import Backend
from lossd.server.telemetry.failures import as_failure

from .batches import run_batch
from .policy import WorkQueue
from .task import NO_WORK, Stage, Stages

_COURTESY_SECONDS = 0.2  # after a call has met others in the queue, for which threads give way between slices


@dataclass(eq=False, slots=True)
class Job:
    """Stages on their way through the scheduler. Times are those of `time.monotonic`."""

    stages: Stages
    deadline: float
    done: Callable[["Job"], None]  # called once, on the event loop, when no thread uses the stages' arrays
    error: LossdError | None = None
    queued: float = 0.0
    started: float = math.inf
    ended: float = 0.0
    running: int = 0  # slices
    withheld: int = 0  # the last slices of its first stage, whose input has yet to arrive
    stage: Stage = field(init=False)  # the one in the queue


class Scheduler:
    """Has a thread for each of the back end's workers. Its methods are for the event loop."""

    def __init__(self, backend: Backend, on_batch: Callable[[int, int], None]) -> None:
        self._backend, self._on_batch = backend, on_batch
        self._loop = asyncio.get_running_loop()
        self._queue: WorkQueue[Job] = WorkQueue(backend.slice_bytes)
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._slice_ended = threading.Condition(self._lock)
        self._dispatch_due = self._closed = self._is_helped = False
        self._last_source, self._overtaken_until = 0, 0.0
        self._threads = [
            threading.Thread(target=self._work, name="lossd-compute", daemon=True) for _ in range(backend.workers)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Job) -> None:
        """It runs after the next `dispatch`, or when a thread is free."""
        job.queued = time.monotonic()
        if not self._next_stage(job):
            job.started = job.ended = job.queued
            job.done(job)
            return
        with self._lock:
            if self._queue:
                self._overtaken_until = job.queued + _COURTESY_SECONDS
            if not job.withheld:
                self._queue.add(job, job.stage.slices, job.stage.slice_bytes, job.stage.batch_group)

    def release(self, job: Job, slices: int) -> None:
        """Let the first slices of a job run, which was submitted with all of them withheld."""
        with self._lock:
            if job.withheld and (released := range(job.stage.slices - job.withheld, slices)):
                job.withheld -= len(released)
                self._queue.extend(job, released)

    def dispatch(self) -> None:
        """Run what has been submitted: here if that is less work than waking a thread, and else on the threads."""
        self._dispatch_due, allowance = False, self._backend.inline_bytes
        while True:
            with self._lock:
                allowance -= self._queue.small_cost
                batch = self._claim(self._queue.take_small()) if allowance > 0 else []
                brief = None if batch else self._brief_job()
                if self._queue and not brief:
                    self._has_work.notify_all()
            if brief and self._help_with(brief):
                continue
            if not batch:
                return
            ended = self._run(batch)
            self._deliver(ended)
            if len(ended) == len(batch):
                return

    def dispatch_soon(self, source: object = None) -> None:
        """Lets calls that have already arrived join the batch, unless the source is the only one that submits."""
        if source is not None and self._last_source == id(source):
            self.dispatch()
        elif not self._dispatch_due:
            self._dispatch_due = True
            self._loop.call_soon(self.dispatch)
        self._last_source = id(source)

    def run(self, stages: Stages) -> asyncio.Future[None]:
        """For the server's own work, which has no deadline and is never cancelled. Little work is done at once."""
        ended: asyncio.Future[None] = self._loop.create_future()

        def done(job: Job) -> None:
            job.stage = NO_WORK  # a thread may keep the job a moment longer, but must not keep its arrays
            if job.error and not ended.cancelled():
                ended.set_exception(job.error)
            elif not ended.cancelled():
                ended.set_result(None)

        self.submit(Job(stages, math.inf, done))
        self.dispatch()
        return ended

    def cancel(self, job: Job, error: LossdError) -> None:
        """Run no more of a job. It is done once its slices that have started have ended."""
        with self._lock:
            waiting = self._has_more(job) and not job.running
            self._fail(job, error)
        if waiting:
            job.done(job)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._has_work.notify_all()
        for thread in self._threads:
            thread.join()

    def _brief_job(self) -> Job | None:
        """The only one in the queue, if its stage is short enough for the loop to stand still meanwhile."""
        if (job := self._queue.only_item()) and job.stage.is_even and not job.withheld:
            return job if job.stage.slices * job.stage.slice_bytes < self._backend.helped_bytes else None
        return None

    def _help_with(self, job: Job) -> bool:
        """Take the place of one thread, which spares a caller in process several changes of thread.

        Tells whether there is more to dispatch.
        """
        with self._lock:
            if not self._has_more(job):  # the threads were quicker
                return False
            job.running += 1  # so that no thread ends the stage
            self._is_helped = True
            self._has_work.notify(min(self._backend.workers, job.stage.slices) - 1)
        while True:
            with self._lock:
                if self._queue.only_item() is not job:
                    self._is_helped = False
                    self._slice_ended.wait_for(lambda: job.running == 1 or job in self._queue)
                    job.running -= 1
                    has_ended = job not in self._queue
                    break
                batch = self._claim(self._queue.take())
            self._run(batch)
        if has_ended and self._advance(job):
            self._deliver([job])
        return bool(self._queue)

    def _work(self) -> None:
        while batch := self._wait_for_batch():
            if ended := self._run(batch):
                self._loop.call_soon_threadsafe(self._deliver, ended)
            del batch, ended  # an idle thread must not keep a request's memory
            if time.monotonic() < self._overtaken_until:
                os.sched_yield()  # or the threads that carry small calls wait for this core's time slice to end

    def _wait_for_batch(self) -> list[tuple[Job, int]]:
        with self._lock:
            self._has_work.wait_for(lambda: self._queue or self._closed)
            batch = [] if self._closed else self._claim(self._queue.take())
            if self._queue and not self._is_helped:  # as when this thread has just queued a job's next stage
                self._has_work.notify()
            return batch

    def _claim(self, batch: list[tuple[Job, int]]) -> list[tuple[Job, int]]:
        now = time.monotonic()
        for job, _ in batch:
            job.running += 1
            if now > job.deadline:
                self._fail(job, DeadlineExceeded("the call's deadline passed while it was queued."))
            elif now < job.started:
                job.started = now
        return batch

    def _run(self, batch: list[tuple[Job, int]]) -> list[Job]:
        """Run a claimed batch, and return the jobs that it ends."""
        live = [(job, index) for job, index in batch if job.error is None]
        rows, failures = run_batch(self._backend, [(job.stage, index) for job, index in live])
        now = time.monotonic()
        with self._lock:
            if live:
                self._on_batch(len(live), rows)
            for place, error in failures.items():
                self._fail(live[place][0], error)
            for job, _ in batch:
                job.running -= 1
                job.ended = now
            self._slice_ended.notify()
            idle = [job for job, _ in batch if not job.running and not self._has_more(job)]
        return list(filter(self._advance, idle))

    def _advance(self, job: Job) -> bool:
        """Queue a job's next stage, or else tell that the job has ended."""
        if self._next_stage(job):
            with self._lock:
                if job.error is None:
                    self._queue.add(job, job.stage.slices, job.stage.slice_bytes, job.stage.batch_group)
                    return False
        return True

    @np.errstate(all="ignore")
    def _next_stage(self, job: Job) -> bool:
        """Move on to the next stage that has slices, and tell whether there is one."""
        try:
            while job.error is None and (stage := next(job.stages, None)):
                if stage.slices:
                    job.stage = stage
                    return True
        except Exception as error:
            job.error = as_failure(error)
        return False

    def _has_more(self, job: Job) -> bool:
        return job in self._queue or job.withheld > 0

    def _fail(self, job: Job, error: LossdError) -> None:
        job.error, job.withheld = job.error or error, 0
        self._queue.remove(job)

    def _deliver(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.done(job)
