"""Which ranks wait for each other. Plain bookkeeping: no tasks and no clock."""

from collections.abc import Hashable, Set


class Barrier[Call: Hashable]:
    """It is full while every rank but the `joined` ones has a call in it.

    A rank has several if a call that is sent again meets its first.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._waiting: dict[int, set[Call]] = {}  # by rank
        self._came: set[int] = set()

    def arrive(self, rank: int, call: Call) -> None:
        self._waiting.setdefault(rank, set()).add(call)
        self._came.add(rank)

    def leave(self, rank: int, call: Call) -> None:
        if call in self.calls_of(rank):
            self._waiting[rank].remove(call)
            if not self._waiting[rank]:
                del self._waiting[rank]

    def calls_of(self, rank: int) -> set[Call]:
        return set(self._waiting.get(rank, ()))

    def waiting(self) -> list[int]:
        return sorted(self._waiting)

    def has_come(self, rank: int) -> bool:
        return rank in self._came

    def is_full(self, joined: Set[int] = frozenset()) -> bool:
        return bool(self._waiting) and len(self._waiting) + len(joined - self._waiting.keys()) == self._world_size

    def missing(self, joined: Set[int] = frozenset()) -> list[int]:
        """The ranks that never came or, if all did, those that have left."""
        absent = [rank for rank in range(self._world_size) if rank not in self._waiting and rank not in joined]
        return [rank for rank in absent if rank not in self._came] or absent
