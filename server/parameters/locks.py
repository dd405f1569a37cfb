"""A readers-writer lock for the event loop."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Self

VALUE_TIER = 0  # of the locks that lookups share


class RWLock:
    """Granted in order of arrival, so a stream of readers cannot keep a writer waiting.

    Whoever holds a lock may go on to acquire those of a higher `tier`, and no others.
    """

    def __init__(self, tier: int = VALUE_TIER) -> None:
        self.tier, self.order = tier, (tier, id(self))
        self.holdings: set[Holding] = set()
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


class Holding:
    """Some locks that one caller holds. As a context manager it releases them."""

    __slots__ = "_locks", "_released"

    def __init__(self) -> None:
        self._locks: list[RWLock] = []
        self._released: asyncio.Event | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def add(self, lock: RWLock) -> None:
        self._locks.append(lock)
        lock.holdings.add(self)

    def release(self) -> None:
        locks, self._locks = self._locks, []
        for lock in locks:
            lock.holdings.remove(self)
            lock.release()
        if self._released:
            self._released.set()

    async def released(self) -> None:
        if self._locks:
            self._released = self._released or asyncio.Event()
            await self._released.wait()


async def holding(*, shared: Iterable[RWLock] = (), exclusive: Iterable[RWLock] = ()) -> Holding:
    """Acquires each lock. All callers go in one order, so they cannot deadlock.

    A writer of values waits for those who hold its locks before it queues, so that lookups go on meanwhile. They then
    wait only for the calls that began in that time, and for the writer itself.
    """
    wanted, held = dict.fromkeys(shared, False) | dict.fromkeys(exclusive, True), Holding()
    ordered, has_waited = sorted(wanted, key=lambda lock: lock.order), False
    try:
        for place, lock in enumerate(ordered):
            if not has_waited and wanted[lock] and lock.tier == VALUE_TIER:
                has_waited = True
                for earlier in {each for later in ordered[place:] for each in later.holdings}:
                    await earlier.released()
            if not lock.try_acquire(exclusive=wanted[lock]):
                await lock.acquire(exclusive=wanted[lock])
            held.add(lock)
    except BaseException:
        held.release()
        raise
    return held


def holding_now(*, shared: Iterable[RWLock], exclusive: Iterable[RWLock]) -> Holding | None:
    """The same if that takes no waiting."""
    held = Holding()
    for lock, is_exclusive in (dict.fromkeys(shared, False) | dict.fromkeys(exclusive, True)).items():
        if not lock.try_acquire(exclusive=is_exclusive):
            held.release()
            return None
        held.add(lock)
    return held
