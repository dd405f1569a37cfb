"""The memory budget that calls in flight and resident parameters share."""

import time

from lossd.protos.errors import LossdError, Overloaded, TooLarge

from .pages import PageCache
from .spare import SpareArrays

WAITING_SECONDS = 1.0  # for a refused caller to come back; longer than the SDK's longest pause


def in_units(nbytes: int) -> str:
    for unit, size in ("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if nbytes >= size:
            return f"{nbytes / size:.4g} {unit}"
    return f"{nbytes} bytes"


class Budget:
    """For use on the event loop only. `spare` arrays and idle `pages` may fill what is left, until it is needed."""

    def __init__(
        self,
        limit: int,
        use: str = "for its inputs, results and scratch",
        flag: str = "--memory-limit",
        pages: PageCache | None = None,
    ) -> None:
        self.limit, self._use, self._flag = limit, use, flag
        self._pages, self.spare = pages, SpareArrays()
        self.in_flight = self.resident = 0
        self._claims: dict[int, float] = {}  # the bytes that parameters were refused, and until when each waits

    @property
    def room(self) -> int:
        """For calls: what the resident parameters leave."""
        return self.limit - self.resident

    def claimed(self) -> int:
        """What new calls must leave for a parameter that was refused, or a busy server would never take it."""
        now = time.monotonic()
        self._claims = {nbytes: until for nbytes, until in self._claims.items() if now < until and nbytes <= self.room}
        return max(self._claims, default=0)

    def reserve(self, nbytes: int, held: int = 0) -> None:
        """Raise what a call holds from `held` to `nbytes`. Call `reclaim` before writing to that memory."""
        others = self.in_flight - held
        if others + nbytes > self.limit - self.resident:
            raise self._refusal(
                nbytes, others, f"the call needs {in_units(nbytes)} {self._use}", "Send fewer rows at a time"
            )
        if self._claims and not held and others + nbytes > self.room - self.claimed():
            raise Overloaded("the server is full: what is left is kept for a parameter that waits for it. Try again.")
        self.in_flight = others + nbytes

    def reclaim(self) -> None:
        """Evict idle pages that are in the way. A call takes its buffers first, so that those are not among it."""
        self.spare.shrink_to(free := self.room - self.in_flight)
        if self._pages:
            self._pages.shrink_to(free - self.spare.nbytes)

    def release(self, nbytes: int) -> None:
        self.in_flight -= nbytes

    def reserve_resident(self, nbytes: int, what: str) -> None:
        if nbytes and self.in_flight + nbytes > self.room:
            if self.claimed() <= nbytes <= self.room:
                self._claims[nbytes] = time.monotonic() + WAITING_SECONDS
            raise self._refusal(nbytes, self.in_flight, f"{what} needs {in_units(nbytes)}", "Delete other parameters")
        self._claims.pop(nbytes, None)
        self.resident += nbytes
        self.reclaim()

    def release_resident(self, nbytes: int) -> None:
        self.resident -= nbytes

    def charge_to_calls(self, nbytes: int) -> None:
        """Resident memory that was just released, and that calls in flight still use. `release` ends that."""
        self.in_flight += nbytes

    def _refusal(self, nbytes: int, others: int, need: str, advice: str) -> LossdError:
        if nbytes <= self.room:
            return Overloaded(
                f"the server is full: {need}, and others hold {in_units(others + self.resident)} of its "
                f"{in_units(self.limit)}. Try again."
            )
        taken = f", of which parameters take {in_units(self.resident)}" if self.resident else ""
        return TooLarge(
            f"{need}, but the server's limit is {in_units(self.limit)}{taken}. {advice}, or raise the "
            f"server's {self._flag}."
        )
