"""A lock and an event that are safe from signal handlers, to give to code that cannot say `with uninterrupted()`."""

import math
import threading
from typing import Any

from .signals import on_main_thread, uninterrupted, wait

# One for each lock that the main thread holds. They end last first, in whatever order the locks are released.
_blocks: list[uninterrupted] = []


class RLock:
    """Handlers are postponed while the main thread holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def acquire(self) -> bool:
        if on_main_thread():
            block = uninterrupted()
            block.__enter__()
            _blocks.append(block)
        return self._lock.acquire()

    def release(self, *exception: object) -> None:
        self._lock.release()
        if on_main_thread():
            _blocks.pop().__exit__()

    __enter__, __exit__ = acquire, release

    def __getattr__(self, name: str) -> Any:
        """What a Condition needs in order to wait."""
        return getattr(self._lock, name)


class Event(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        with uninterrupted():
            return wait(super().wait, math.inf if timeout is None else timeout)
