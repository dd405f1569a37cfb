"""The future of a call."""

import contextlib
import math
import os
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, TypeVar

from ..protos.errors import LossdError
from ._signals import uninterrupted, wait

Result = TypeVar("Result")


class CallFuture(Future[Result]):
    """No signal handler runs while a method holds its lock, which the thread that reads replies needs too.

    In a forked child, where no thread would ever settle it, it raises in place of waiting.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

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
            return self._pid == os.getpid() and super().cancel()

    def cancelled(self) -> bool:
        with uninterrupted():
            return super().cancelled()

    def running(self) -> bool:
        with uninterrupted():
            return super().running()

    def done(self) -> bool:
        with uninterrupted():
            return super().done()

    def add_done_callback(self, fn: Callable[[Future[Result]], object]) -> None:
        with uninterrupted():
            super().add_done_callback(fn)

    def __repr__(self) -> str:
        with uninterrupted():
            return super().__repr__()

    def _wait(self, timeout: float | None) -> None:
        if self._pid != os.getpid() and not self.done():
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
