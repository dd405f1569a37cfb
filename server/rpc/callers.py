"""Tells callers apart, for the log and so that none can keep the server's memory to itself."""

import re
import time
import weakref
from typing import NamedTuple

from lossd.protos.addresses import CALLER
from lossd.protos.errors import Overloaded
from lossd.server.memory.budget import WAITING_SECONDS, Budget

from .reporting import Context


class Caller(NamedTuple):
    name: str | None  # its own choice, which the SDK makes at random for each client
    peer: str

    @classmethod
    def of(cls, context: Context) -> "Caller":
        name = next((str(value) for key, value in context.invocation_metadata() or () if key == CALLER), "")
        return cls(name if re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) else None, context.peer())


class Shares:
    """Divides a budget. A lone caller may fill it, but must leave room for a refused one that holds less."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.waiting: dict[Share, tuple[int, float]] = {}  # the bytes that each was refused, and until when it waits
        self._shares: weakref.WeakValueDictionary[str, Share] = weakref.WeakValueDictionary()

    def of(self, caller: Caller) -> "Share":
        return self._shares.setdefault(caller.name or caller.peer, Share(self))

    def wanted_by_others(self, share: "Share") -> dict["Share", int]:
        now = time.monotonic()
        self.waiting = {other: wish for other, wish in self.waiting.items() if now < wish[1]}
        return {other: nbytes for other, (nbytes, _) in self.waiting.items() if other is not share}


class Share:
    """One caller's way to the budget, with the same methods."""

    def __init__(self, shares: Shares) -> None:
        self._shares, self._budget = shares, shares.budget
        self.in_flight = 0

    def reserve(self, nbytes: int, held: int = 0) -> None:
        try:
            if self._shares.waiting:
                self._give_way(nbytes, held)
            self._budget.reserve(nbytes, held)
        except Overloaded:
            self._shares.waiting[self] = nbytes, time.monotonic() + WAITING_SECONDS
            raise
        self.in_flight += nbytes - held

    def reclaim(self) -> None:
        self._budget.reclaim()

    def release(self, nbytes: int) -> None:
        self.in_flight -= nbytes
        self._budget.release(nbytes)

    def is_in_the_way(self) -> bool:
        return bool(self.in_flight and (self._shares.wanted_by_others(self) or self._budget.claimed()))

    def _give_way(self, nbytes: int, held: int) -> None:
        wanted = self._shares.wanted_by_others(self)
        owed = max((size for other, size in wanted.items() if other.in_flight < self.in_flight - held), default=0)
        if 0 <= self._budget.room - self._budget.in_flight - (nbytes - held) < owed:
            raise Overloaded("the server is full: what is left is kept for callers that hold less. Try again.")
        if self in self._shares.waiting and nbytes >= self._shares.waiting[self][0]:
            del self._shares.waiting[self]
