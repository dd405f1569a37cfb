"""An engine inside another program's process, with an event loop of its own that the program's threads can borrow."""

import asyncio
import atexit
import contextlib
import functools
import queue
import selectors
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from typing import Any

from lossd.server.engine.engine import Engine
from lossd.server.memory.host import HostMemory
from lossd.server.telemetry.metrics import Metrics

from .devices import open_device
from .settings import Settings
from .starting import start_engine

_HELPER_THREADS = 8  # for files, copies and callers' progress callbacks


class _Selector(selectors.DefaultSelector):
    def __init__(self, lock: threading.Lock) -> None:
        super().__init__()
        self._lock = lock

    def select(self, timeout: float | None = None) -> Any:
        self._lock.release()
        try:
            return super().select(timeout)
        finally:
            self._lock.acquire()


class _DaemonExecutor(Executor):
    """ThreadPoolExecutor refuses work once the main thread has ended, when a program may still save its parameters."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name="lossd-helper", daemon=True) for _ in range(_HELPER_THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._work.put((future, functools.partial(function, *arguments, **options)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in self._threads:
            self._work.put(None)
        for thread in self._threads if wait else ():
            thread.join(timeout=1)  # one may be in a caller's callback, which waits for this

    def _serve(self) -> None:
        while work := self._work.get():
            future, call = work
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
            del work, future, call  # an idle thread must not keep their arrays


class BorrowableLoop(asyncio.SelectorEventLoop):
    """Inside `with loop:` any thread may do what is otherwise for the loop's alone, but for awaiting.

    The loop's thread holds a lock except while it is idle. That spares a small call two changes of thread, which would
    take several times as long as the call.
    """

    def __init__(self) -> None:
        self._lock, self._has_news = threading.Lock(), False
        super().__init__(_Selector(self._lock))
        self.set_debug(False)  # which would insist on one thread
        self._helpers = _DaemonExecutor()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._has_news = False

    def __exit__(self, *exception: object) -> None:
        if self._has_news and self.is_running():
            self.call_soon_threadsafe(int)  # which wakes it
        self._lock.release()

    def run_forever(self) -> None:
        with self._lock:
            super().run_forever()

    def run_in_executor(self, executor: Any, *call: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        return super().run_in_executor(executor or self._helpers, *call)

    def close(self) -> None:
        self._helpers.shutdown()
        super().close()

    def call_soon(self, *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        self._has_news = True
        return super().call_soon(*arguments, **options)

    def call_at(self, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._has_news = True
        return super().call_at(*arguments, **options)


class EmbeddedEngine:
    """Making one compiles the kernels or loads them, and raises StartupError if it cannot."""

    def __init__(self, settings: Settings) -> None:
        metrics = Metrics({})
        device = open_device(settings, metrics, lambda lost: None)
        self.loop, self._stopping = BorrowableLoop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="lossd-engine", daemon=True)
        self._thread.start()
        starting = start_engine(settings, device, HostMemory(settings.memory_limit, self.loop.call_later), metrics)
        try:
            self.engine: Engine = asyncio.run_coroutine_threadsafe(starting, self.loop).result()
        except BaseException:
            self.close()
            raise

    def start[Result](self, work: Coroutine[Any, Any, Result]) -> asyncio.Future[Result]:
        """For the loop, or a thread that has borrowed it, on which `work` then runs until it first waits."""
        own = asyncio._get_running_loop()
        asyncio._set_running_loop(self.loop)
        try:
            return asyncio.Task(work, loop=self.loop, eager_start=True)
        finally:
            asyncio._set_running_loop(own)

    def soon(self, callback: Callable[[], object]) -> None:
        """Call it on the loop, unless that has ended. Any thread may ask, even the garbage collector on the loop's."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        """Cancel its work, and free it soon."""
        self.soon(self._stopping.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _run(self) -> None:
        atexit.register(self.close)
        with contextlib.closing(self.loop):
            self.loop.run_until_complete(self._serve())
        atexit.unregister(self.close)

    async def _serve(self) -> None:
        await self._stopping.wait()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        if engine := vars(self).pop("engine", None):
            engine.close()
