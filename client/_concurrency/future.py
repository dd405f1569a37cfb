"""The future of a call."""

import contextlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any

from lossd.protos.errors import LossdError

from .forks import Origin
from .locks import Event, RLock
from .signals import uninterrupted, wait


class _Waiters(list[Any]):
    """`wait` and `as_completed` add a waiter to each future, and whoever settles one takes that waiter's locks."""

    def append(self, waiter: Any) -> None:
        if not isinstance(waiter.event, Event):
            waiter.event, waiter.lock = Event(), RLock()
        super().append(waiter)


class CallFuture[Result](Future[Result]):
    """No signal handler runs under its locks: one that was left held would stop the thread that reads replies.

    In a forked child, where no thread would ever settle it, it raises in place of waiting.
    """

    def __init__(self) -> None:
        super().__init__()
        self._condition = threading.Condition(RLock())  # type: ignore[arg-type]
        self._waiters = _Waiters()
        self._origin = Origin()

    def settle(self, outcome: Result | LossdError) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            if isinstance(outcome, LossdError):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)

    def on_cancel(self, withdraw: Callable[[], object]) -> None:
        def on_done(future: Future[Result]) -> None:
            if future.cancelled():
                withdraw()
                future.set_running_or_notify_cancel()  # wakes wait() and as_completed()

        self.add_done_callback(on_done)

    def result(self, timeout: float | None = None) -> Result:
        with uninterrupted():
            self._wait(timeout)
            return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with uninterrupted():
            self._wait(timeout)
            return super().exception(0)

    def cancel(self) -> bool:
        with uninterrupted():
            return self._origin.is_here() and super().cancel()

    def _wait(self, timeout: float | None) -> None:
        if not self._origin.is_here() and not self.done():
            raise LossdError("the call was made before a fork, so its answer goes to the parent process.")
        wait(self._is_done_within, math.inf if timeout is None else timeout)

    def _is_done_within(self, timeout: float) -> bool:
        try:
            super().exception(timeout)
        except TimeoutError:
            return False
        except CancelledError:
            pass
        return True


def failed(error: LossdError) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future
