"""A readers-writer lock for the event loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager


class RWLock:
    """Granted in order of arrival, so a stream of readers cannot keep a writer waiting.

    Whoever holds a lock may go on to acquire those of a higher `tier`, and no others.
    """

    def __init__(self, tier: int = 0) -> None:
        self.order = tier, id(self)
        self._waiting: deque[tuple[bool, asyncio.Future[None]]] = deque()
        self._holders, self._exclusive = 0, False

    def is_held(self) -> bool:
        return self._holders > 0

    def try_acquire(self, *, exclusive: bool) -> bool:
        if is_free := not self._waiting and self._admits(exclusive):
            self._holders, self._exclusive = self._holders + 1, exclusive
        return is_free

    async def acquire(self, *, exclusive: bool) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((exclusive, granted))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self._holders -= not granted.cancelled()
            self._grant()
            raise

    def release(self) -> None:
        self._holders -= 1
        self._grant()

    def _admits(self, exclusive: bool) -> bool:
        return not self._holders or not (exclusive or self._exclusive)

    def _grant(self) -> None:
        while self._waiting:
            exclusive, granted = self._waiting[0]
            if not granted.cancelled():
                if not self._admits(exclusive):
                    return
                self._holders, self._exclusive = self._holders + 1, exclusive
                granted.set_result(None)
            self._waiting.popleft()


async def holding(*, shared: Iterable[RWLock] = (), exclusive: Iterable[RWLock] = ()) -> AbstractContextManager[object]:
    """Acquires each lock, and the result releases them. All callers go in one order, so they cannot deadlock."""
    wanted = dict.fromkeys(shared, False) | dict.fromkeys(exclusive, True)
    with contextlib.ExitStack() as stack:
        for lock in sorted(wanted, key=lambda lock: lock.order):
            await lock.acquire(exclusive=wanted[lock])
            stack.callback(lock.release)
        return stack.pop_all()


def holding_now(*, shared: Iterable[RWLock], exclusive: Iterable[RWLock]) -> AbstractContextManager[object] | None:
    """The same if that takes no waiting."""
    with contextlib.ExitStack() as stack:
        for lock, is_exclusive in (dict.fromkeys(shared, False) | dict.fromkeys(exclusive, True)).items():
            if not lock.try_acquire(exclusive=is_exclusive):
                return None
            stack.callback(lock.release)
        return stack.pop_all()
