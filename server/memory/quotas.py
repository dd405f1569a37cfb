"""Keeps any one caller from having the server's memory to itself."""

import time
import weakref

from lossd.protos.errors import Overloaded

from .budget import WAITING_SECONDS, Budget


class Quotas:
    """Divides a budget. A lone caller may fill it, but must leave room for a refused one that holds less."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.waiting: dict[
            CallerQuota, tuple[int, float]
        ] = {}  # the bytes that each was refused, and until when it waits
        self._quotas: weakref.WeakValueDictionary[str, CallerQuota] = weakref.WeakValueDictionary()

    def of(self, caller: str) -> "CallerQuota":
        return self._quotas.setdefault(caller, CallerQuota(self))

    def wanted_by_others(self, quota: "CallerQuota") -> dict["CallerQuota", int]:
        now = time.monotonic()
        self.waiting = {other: wish for other, wish in self.waiting.items() if now < wish[1]}
        return {other: nbytes for other, (nbytes, _) in self.waiting.items() if other is not quota}


class CallerQuota:
    """One caller's way to the budget, with the same methods."""

    def __init__(self, quotas: Quotas) -> None:
        self._quotas, self._budget = quotas, quotas.budget
        self.in_flight = 0

    def reserve(self, nbytes: int, held: int = 0) -> None:
        try:
            if self._quotas.waiting:
                self._give_way(nbytes, held)
            self._budget.reserve(nbytes, held)
        except Overloaded:
            self._quotas.waiting[self] = nbytes, time.monotonic() + WAITING_SECONDS
            raise
        self.in_flight += nbytes - held

    def release(self, nbytes: int) -> None:
        self.in_flight -= nbytes
        self._budget.release(nbytes)

    def is_in_the_way(self) -> bool:
        return bool(self.in_flight and (self._quotas.wanted_by_others(self) or self._budget.claimed()))

    def _give_way(self, nbytes: int, held: int) -> None:
        wanted = self._quotas.wanted_by_others(self)
        owed = max((size for other, size in wanted.items() if other.in_flight < self.in_flight - held), default=0)
        if 0 <= self._budget.room - self._budget.in_flight - (nbytes - held) < owed:
            raise Overloaded("the server is full: what is left is kept for callers that hold less. Try again.")
        if self in self._quotas.waiting and nbytes >= self._quotas.waiting[self][0]:
            del self._quotas.waiting[self]
