"""All that the SDK does later: deadlines, retries and freeing idle memory."""

import asyncio
import contextlib
import functools
import queue
import threading
from collections.abc import Callable

from .forks import Hook, at_fork

_STALL_SECONDS, _IDLE_SECONDS = 0.005, 1.0


class DeliveryThread(threading.Thread):
    """A thread that ends calls and so runs their futures' callbacks. It cannot wait for a call."""


class _Timers:
    """One thread keeps the time and workers run the callbacks, so that one that blocks holds up no other."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._due: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._submitted = 0
        self._is_watching = False
        threading.Thread(target=self._loop.run_forever, name="lossd-timers", daemon=True).start()

    def add(self, seconds: float, callback: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(self._loop.call_later, seconds, self._submit, callback)

    def _submit(self, callback: Callable[[], object]) -> None:
        self._due.put(callback)
        self._submitted += 1
        if not self._is_watching:
            self._watch(1)

    def _watch(self, workers: int) -> None:
        self._is_watching = not self._due.empty()
        if self._is_watching:
            self._loop.call_later(_STALL_SECONDS, self._add_workers, workers, self._submitted)

    def _add_workers(self, most: int, submitted_before: int) -> None:
        """For callbacks that have waited since the last look: twice as many each time, until none has."""
        stalled = self._due.qsize() - (self._submitted - submitted_before)
        count = max(0, min(stalled, most))
        self._watch(2 * count or 1)
        for _ in range(count):
            DeliveryThread(target=self._work, name="lossd-worker", daemon=True).start()

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._due.get(timeout=_IDLE_SECONDS)()


_timers = functools.cache(_Timers)
at_fork(Hook.TIMERS, in_child=_timers.cache_clear)


def later(seconds: float, callback: Callable[[], object]) -> None:
    """Callbacks may block, and may run at the same time as each other."""
    _timers().add(seconds, callback)
