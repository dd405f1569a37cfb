"""The memory budget that calls in flight share."""

from ..protos.errors import Overloaded, TooLarge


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
        self.in_flight = 0

    def reserve(self, nbytes: int, held: int = 0) -> None:
        """Raise what a call holds from `held` to `nbytes`."""
        others = self.in_flight - held
        if nbytes > self.limit:
            raise TooLarge(
                f"the call needs {in_units(nbytes)} {self._use}, but the server's limit "
                f"is {in_units(self.limit)}. Send fewer rows at a time, or raise the server's {self._flag}."
            )
        if others + nbytes > self.limit:
            raise Overloaded(
                f"the server is full: the call needs {in_units(nbytes)}, and others hold "
                f"{in_units(others)} of its {in_units(self.limit)}. Try again."
            )
        self.in_flight = others + nbytes

    def release(self, nbytes: int) -> None:
        self.in_flight -= nbytes
