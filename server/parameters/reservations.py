"""Memory that is set aside for resident arrays."""

from typing import Self

from lossd.protos.tensors import Spec
from lossd.server.memory.budget import Budget
from lossd.server.ops.core.stages import byte_count

OBJECT_BYTES = 4096  # of any parameter, so that empty ones cannot pile up for free


def bytes_of(spec: Spec) -> int:
    """What a parameter takes from the budget before it has a gradient or optimizer state."""
    return OBJECT_BYTES + byte_count(spec)


class Reservation:
    """A part of the budget, with one owner. As a context manager it gives back what it has not handed on."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.nbytes = budget, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shrink_to(0)

    def grow_to(self, nbytes: int, what: str) -> None:
        """Raises TooLarge or Overloaded, which say `what` needs the memory."""
        if nbytes > self.nbytes:
            self._budget.reserve_resident(nbytes - self.nbytes, what)
            self.nbytes = nbytes

    def shrink_to(self, nbytes: int) -> None:
        if nbytes < self.nbytes:
            self._budget.release_resident(self.nbytes - nbytes)
            self.nbytes = nbytes

    def take(self, other: "Reservation", nbytes: int) -> None:
        assert 0 <= nbytes <= other.nbytes
        other.nbytes -= nbytes
        self.nbytes += nbytes
