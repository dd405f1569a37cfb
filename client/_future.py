"""The future of a call."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from ..protos.errors import LossdError

Result = TypeVar("Result")


class CallFuture(Future[Result]):
    """In a forked child, where no thread would ever settle it, it raises in place of waiting."""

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
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def cancel(self) -> bool:
        return self._pid == os.getpid() and super().cancel()

    def _check_process(self) -> None:
        if self._pid != os.getpid() and not self.done():
            raise LossdError("the call was made before a fork, so its answer goes to the parent process.")


def failed(error: LossdError) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future
