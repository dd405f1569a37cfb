"""The memory budget that calls in flight and resident parameters share."""

from ..protos.errors import LossdError, Overloaded, TooLarge


def in_units(nbytes: int) -> str:
    for unit, size in ("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if nbytes >= size:
            return f"{nbytes / size:.4g} {unit}"
    return f"{nbytes} bytes"


class Budget:
    """For use on the event loop only."""

    def __init__(
        self, limit: int, use: str = "for its inputs, results and scratch", flag: str = "--memory-limit"
    ) -> None:
        self.limit, self._use, self._flag = limit, use, flag
        self.in_flight = self.resident = 0

    @property
    def room(self) -> int:
        """For calls: what the resident parameters leave."""
        return self.limit - self.resident

    def reserve(self, nbytes: int, held: int = 0) -> None:
        """Raise what a call holds from `held` to `nbytes`."""
        others = self.in_flight - held
        if others + nbytes > self.limit - self.resident:
            raise self._refusal(
                nbytes, others, f"the call needs {in_units(nbytes)} {self._use}", "Send fewer rows at a time"
            )
        self.in_flight = others + nbytes

    def release(self, nbytes: int) -> None:
        self.in_flight -= nbytes

    def reserve_resident(self, nbytes: int, what: str) -> None:
        if nbytes and self.in_flight + nbytes > self.room:
            raise self._refusal(nbytes, self.in_flight, f"{what} needs {in_units(nbytes)}", "Delete other parameters")
        self.resident += nbytes

    def release_resident(self, nbytes: int) -> None:
        self.resident -= nbytes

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
