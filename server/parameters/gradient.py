"""A parameter's gradient: sums over the rows that each rank has looked up, and a dense array if a head needs it."""

from collections.abc import Mapping

from lossd.server.kernels import Backend, DeviceArray
from lossd.server.memory.budget import Budget
from lossd.server.memory.pages import mapped_zeros
from lossd.server.ops.core.stages import in_parts
from lossd.server.ops.core.sums import DenseSum, RowSums
from lossd.server.scheduling.task import Stage

from .reservations import Reservation

_HEADROOM = 0.25  # of sums that have to grow, so that batches which vary a little do not make them grow again
_MOST_IDLE_BYTES = 64 * 1024  # that sums keep for the next round however few rows this one had


def _index_length(capacity: int) -> int:
    return 1 << (2 * capacity - 1).bit_length() if capacity else 0


def _bytes_for(sums: RowSums, capacity: int) -> int:
    return capacity * (8 + sums.width * sums.dtype.itemsize) + 8 * _index_length(capacity)


class Gradient(DenseSum):
    """Its arrays serve round after round. `nbytes` are theirs, and a part of the parameter's `memory`."""

    def __init__(self, memory: Reservation) -> None:
        self.by_rank: dict[int, RowSums] = {}
        self.dense: DeviceArray = None  # zeros, unless it `is_dense`
        self.is_dense = False
        self.openings = self.nbytes = 0
        self._memory = memory

    def open(self) -> DeviceArray:
        self.openings += 1
        self.is_dense = True
        return self.dense

    def of_rank(self, rank: int, table: DeviceArray) -> RowSums:
        if (sums := self.by_rank.get(rank)) is None:
            sums = self.by_rank[rank] = RowSums(table.shape[0], table.shape[1], table.dtype)
        sums.expected = 0
        return sums

    def with_rows(self) -> list[RowSums]:
        """The lowest rank's first."""
        return [sums for _, sums in sorted(self.by_rank.items()) if sums.count]

    def merged_rows(self) -> RowSums | None:
        """The one rank's sums that have rows, once the ranks' are merged."""
        for sums in self.by_rank.values():
            if sums.count:
                return sums
        return None

    def charge(self, nbytes: int, what: str) -> None:
        """For arrays that are about to be made. `settle` gives back what is then not in use."""
        if self._memory.nbytes:  # or the parameter is gone
            self._memory.grow_to(self._memory.nbytes + nbytes, what)
            self.nbytes += nbytes

    def settle(self) -> None:
        used = sum(_bytes_for(sums, len(sums.rows)) for sums in self.by_rank.values())
        used += 0 if self.dense is None else self.dense.nbytes
        self._memory.shrink_to(max(0, self._memory.nbytes - (self.nbytes - used)))
        self.nbytes = used

    def clear(self) -> None:
        """For the next round, once the dense array is zero. Sums that were far too large for this one are freed."""
        self.openings, self.is_dense = 0, False
        for rank, sums in list(self.by_rank.items()):
            if len(sums.rows) > 4 * sums.needed and _bytes_for(sums, len(sums.rows)) > _MOST_IDLE_BYTES:
                del self.by_rank[rank]
                self.settle()
            sums.clear()


class Growth:
    """Larger arrays for those of some sums that lack room for the rows that they expect.

    `charge` and `settle` are for the event loop, and its `stage` runs between them.
    """

    def __init__(self, candidates: Mapping[RowSums, Gradient]) -> None:
        self._lacking: list[tuple[Gradient, RowSums]] = []
        self._capacities: list[int] = []
        for sums, gradient in candidates.items():
            if (needed := min(sums.height, sums.count + sums.expected)) > sums.needed:
                sums.needed = needed
            if needed > len(sums.rows) or sums.values is None:
                self._lacking.append((gradient, sums))
                self._capacities.append(needed)

    def __bool__(self) -> bool:
        return bool(self._lacking)

    def charge(self, budget: Budget, held: int = 0) -> None:
        """`held` is what the call that needs the room has of the same budget."""
        all_sums, free = [sums for _, sums in self._lacking], budget.room - budget.in_flight
        generous = [
            min(sums.height, int(least * (1 + _HEADROOM))) if len(sums.rows) else least
            for sums, least in zip(all_sums, self._capacities, strict=True)
        ]
        if 2 * sum(map(_bytes_for, all_sums, generous)) <= free:
            self._capacities = generous
        for gradient, sums in self._lacking:
            if not sums.count:  # which has nothing to copy
                sums.release()
                gradient.settle()
        sizes, what = list(map(_bytes_for, all_sums, self._capacities)), "the gradient of these lookups"
        check_fits(budget, sum(sizes), held, what)
        for (gradient, _), nbytes in zip(self._lacking, sizes, strict=True):
            gradient.charge(nbytes, what)

    def stage(self, backend: Backend) -> Stage:
        def grow(place: int) -> None:
            sums, capacity = self._lacking[place][1], self._capacities[place]
            values = backend.resident_zeros((capacity, sums.width), sums.dtype)
            rows = mapped_zeros((capacity,), sums.rows.dtype)
            index = mapped_zeros((_index_length(capacity),), sums.rows.dtype)
            if count := sums.count:
                values[:count], rows[:count] = sums.values[:count], sums.rows[:count]
            sums.values, sums.rows, sums.index, sums.is_indexed = values, rows, index, False

        cost = max(_bytes_for(sums, sums.count) for _, sums in self._lacking)
        return in_parts(grow, range(len(self._lacking)), cost)

    def settle(self) -> None:
        for gradient, _ in self._lacking:
            gradient.settle()


def check_fits(budget: Budget, nbytes: int, held: int, what: str) -> None:
    """Raises TooLarge for a gradient that would not fit beside its own call, however long that waited for others."""
    if nbytes + held > budget.room:
        budget.reserve_resident(nbytes + held, f"{what}, with its call," if held else what)
