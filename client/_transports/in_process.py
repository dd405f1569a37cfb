"""The transport to an engine in this process, with no socket and no copy. It is the client's only use of the server."""

import asyncio
import concurrent.futures
import functools
import queue
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import Message
from grpc_health.v1.health_pb2 import HealthCheckResponse

from lossd.client._concurrency.forks import Origin
from lossd.client._concurrency.future import CallFuture
from lossd.client._concurrency.signals import receive, uninterrupted
from lossd.client._concurrency.timers import later
from lossd.client._environment import callers_gpu
from lossd.client._results import Results
from lossd.protos import parameters_pb2 as messages
from lossd.protos.errors import Cancelled, DeadlineExceeded, LossdError, Unavailable
from lossd.protos.sequels import SEQUELS, set_patience
from lossd.protos.tensors import Array

from .base import Distance, Download, Progress, Request, Transport, Upload, chunks_with_progress, expand
from .retries import Retries

if TYPE_CHECKING:
    from lossd.server import EmbeddedEngine, Outputs


class _FromProgress(BaseException):
    """Carries what a caller's `progress` raised past the handling of the engine's own errors."""


class InProcessTransport(Transport):
    """A small call runs on its caller's thread. Any other is a task on the engine's loop, which minds its deadline."""

    address, distance = "inprocess", Distance.PROCESS

    def __init__(self, state_dir: Path) -> None:
        from lossd import server

        try:
            self._embedded: EmbeddedEngine = server.EmbeddedEngine(server.engine_settings(state_dir, callers_gpu()))
        except (ValueError, server.StartupError) as error:
            raise Unavailable(f"the engine did not start: {error}") from None
        self._engine, self._loop, self._as_failure = self._embedded.engine, self._embedded.loop, server.as_failure
        self._origin, self._tasks = Origin(), set[concurrent.futures.Future[Any]]()
        self._stop = weakref.finalize(self, _stop, self._embedded, self._origin)

    def compute(self, request: Request, timeout: float) -> Results[Array]:
        attempt = functools.partial(self._engine.compute, request.header, request.arrays, timeout)
        return _results(self._call("the call", attempt, timeout))

    def submit(self, request: Request, timeout: float) -> concurrent.futures.Future[Results[Array]]:
        future: CallFuture[Results[Array]] = CallFuture()

        def settle(task: "concurrent.futures.Future[Outputs]") -> None:
            try:
                future.settle(_results(_result_of(task)))
            except LossdError as error:
                future.settle(error)

        with uninterrupted():
            arrays = [np.array(each, order="C") for each in request.arrays]
            attempt = functools.partial(self._engine.compute, request.header, arrays, timeout)
            started = self._start("the call", attempt, timeout)
            if isinstance(started, concurrent.futures.Future):
                future.on_cancel(started.cancel)
                started.add_done_callback(lambda task: later(0, lambda: settle(task)))  # off the loop, for callbacks
            else:
                future.settle(_results(started))
        return future

    def ask(self, method: str, request: Message, timeout: float) -> Any:
        async def answer() -> Any:
            if method == "Check":
                return HealthCheckResponse(status=HealthCheckResponse.SERVING)
            return await self._engine.unary[method](request)

        set_patience(request, timeout)
        if method in SEQUELS:  # which mostly wait for nothing
            return self._call(method, lambda: self._embedded.start(answer()), timeout)
        return self._run(method, answer, timeout)

    def put(
        self, request: Upload, arrays: Sequence[Array], progress: Progress, timeout: float
    ) -> messages.ParameterInfo:
        async def data() -> AsyncIterator[Any]:
            chunks = chunks_with_progress(arrays, functools.partial(_report, progress))
            while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
                yield chunk

        if isinstance(request, messages.PutRequest):
            return self._run("Put", lambda: self._engine.parameters.put(request, data()), timeout)
        return self._run("Write", lambda: self._engine.parameters.write(request, data()), timeout)

    def get(self, request: messages.GetRequest, progress: Progress, timeout: float) -> Download:
        async def copy() -> Download:
            async with self._engine.parameters.get(request) as (first, chunks):
                download, done = Download.announced_by(first), 0
                assembly = download.assembly()
                async for chunk in chunks:
                    await asyncio.to_thread(assembly.feed, chunk.data)
                    await asyncio.to_thread(_report, progress, done := done + chunk.nbytes, download.nbytes)
            return download

        return self._run("Get", copy, timeout)

    def close(self) -> None:
        if self._stop.detach() and self._origin.is_here():
            self._embedded.close()
            for task in list(self._tasks):  # those that came too late for the loop to see them
                task.cancel()

    def _call[Result](self, what: str, attempt: Callable[[], asyncio.Future[Result]], timeout: float) -> Result:
        with uninterrupted():
            started = self._start(what, attempt, timeout)
            return self._wait(started) if isinstance(started, concurrent.futures.Future) else started

    def _start[Result](
        self, what: str, attempt: Callable[[], asyncio.Future[Result]], timeout: float
    ) -> Result | concurrent.futures.Future[Result]:
        self._check(what, timeout)
        with self._loop:
            first = attempt()
            if first.done() and not first.exception():
                return first.result()

        def cancel_first(task: object) -> None:
            """For a task that is cancelled before it has begun."""
            if not first.done():
                self._embedded.soon(first.cancel)

        task = self._schedule(self._until_done(what, attempt, timeout, first))
        task.add_done_callback(cancel_first)
        return task

    def _schedule[Result](self, work: Coroutine[None, None, Result]) -> concurrent.futures.Future[Result]:
        with self._loop:
            if not self._stop.alive:
                work.close()
                raise Cancelled("the client is closed.")
            self._tasks.add(task := asyncio.run_coroutine_threadsafe(work, self._loop))
        task.add_done_callback(self._tasks.discard)
        return task

    def _run[Result](self, what: str, attempt: Callable[[], Awaitable[Result]], timeout: float) -> Result:
        with uninterrupted():
            self._check(what, timeout)
            return self._wait(self._schedule(self._until_done(what, attempt, timeout)))

    def _check(self, what: str, timeout: float) -> None:
        if not self._origin.is_here():
            raise LossdError("an engine in process stays with the parent of a fork. Call connect again in the child.")
        if not self._stop.alive:
            raise Cancelled("the client is closed.")
        if timeout <= 0:
            raise _late(what, timeout)

    def _wait[Result](self, task: concurrent.futures.Future[Result]) -> Result:
        done: queue.SimpleQueue[object] = queue.SimpleQueue()
        task.add_done_callback(done.put)
        try:
            receive(done)
        finally:
            task.cancel()
        return _result_of(task)

    async def _until_done[Result](
        self,
        what: str,
        attempt: Callable[[], Awaitable[Result]],
        timeout: float,
        first: Awaitable[Result] | None = None,
    ) -> Result:
        retries, ends = Retries(), self._loop.time() + timeout
        while (left := ends - self._loop.time()) > 0:
            work, first = asyncio.ensure_future(first or attempt()), None
            try:
                await asyncio.wait([work], timeout=left)
            finally:
                is_late = work.cancel()  # without waiting for it to end
            if is_late:
                break
            try:
                return work.result()
            except Exception as error:
                if (pause := retries.pause_after(failure := self._as_failure(error))) is None:
                    raise failure from None
            await asyncio.sleep(min(pause, ends - self._loop.time()))
        raise retries.cause_of_delay(timeout) or _late(what, timeout)


def _stop(embedded: "EmbeddedEngine", origin: Origin) -> None:
    if origin.is_here():
        embedded.stop()


def _results(outputs: "Outputs") -> Results[Array]:
    arrays, compact = outputs
    for name, spec in compact.items():
        arrays[name] = expand(spec, arrays.pop(f"{name}.indices"), arrays.pop(f"{name}.values"))
    return Results(arrays)


def _late(what: str, timeout: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"no answer to {what} within {timeout:g} s. If it needs longer, pass timeout=.")


def _result_of[Result](task: concurrent.futures.Future[Result]) -> Result:
    try:
        return task.result()
    except concurrent.futures.CancelledError:
        raise Cancelled("the client was closed during the call.") from None
    except LossdError as error:
        raise error.with_traceback(None) from None  # as if it had come from a server
    except _FromProgress as carried:
        raise carried.args[0] from None


def _report(progress: Progress, done: int, total: int) -> None:
    try:
        progress(done, total)
    except BaseException as error:
        raise _FromProgress(error) from None
