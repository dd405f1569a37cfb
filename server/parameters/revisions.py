"""What a part of a parameter holds, and which writes it has had. Plain bookkeeping."""

import secrets
from collections import deque
from typing import NamedTuple

from lossd.protos.parameters_pb2 import Writer

NO_STATE = 0  # the revision of the optimizer state of any parameter that has none

_MOST_WRITES = 1024  # by which one rank can be ahead of another


def new_revision() -> int:
    return secrets.randbits(64)


class _Write(NamedTuple):
    id: bytes
    round: int
    world_size: int
    calls: dict[int, int]  # of the ranks that have made it


class History:
    """Of a parameter's values, or of its optimizer state. Equal revisions mean equal contents, in checkpoints too.

    Ranks make the same writes in the same order, each at its own pace. The first to make one applies it, and the
    others only catch up, so a slow rank never undoes a quick one's later write.
    """

    def __init__(self, revision: int) -> None:
        self.revision = revision
        self.last_write: bytes | None = None  # the id of the one that gave this revision
        self._writes: deque[_Write] = deque(maxlen=_MOST_WRITES)

    def change(self, revision: int | None = None, write: bytes | None = None) -> None:
        self.revision, self.last_write = new_revision() if revision is None else revision, write

    def absorbs(self, writer: Writer, write: bytes, round: int, revision: int | None = None) -> bool:
        """Whether a write has had its effect already, in which case the rank now counts as having made it.

        `revision` is the one that it would give, if that is known.
        """
        if writer.call and any(each.calls.get(writer.rank) == writer.call for each in self._writes):
            return True
        for each in self._ahead_of(writer, round):
            if each.id == write:
                each.calls[writer.rank] = writer.call
                return True
        if is_in_place := write == self.last_write or revision == self.revision:
            self.record(writer, write, round)
        return is_in_place

    def record(self, writer: Writer, write: bytes, round: int) -> None:
        self._writes.append(_Write(write, round, writer.world_size, {writer.rank: writer.call}))

    def _ahead_of(self, writer: Writer, round: int) -> list[_Write]:
        """The writes that other ranks have made since this one's last, in their order."""
        ahead = []
        for each in reversed(self._writes):
            if writer.rank in each.calls or (each.round, each.world_size) != (round, writer.world_size):
                break
            ahead.append(each)
        return ahead[::-1]
