"""Which shard holds which rows of a parameter.

Rows are dealt out in turn, one at a time. That spreads ids which are sorted by frequency, and since it depends on the
id alone, a head and its bias lie together, and resizing moves no row.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from .errors import quoted
from .tensors import Array, Spec

SHARD_KEY = "lossd-shard"  # of the metadata in which a caller says which shard it takes a server for
MOST_SHARDS = 1024


class Shard(NamedTuple):
    """One of `count` servers. It numbers the rows that it holds from 0: those are their local ids."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,9}) */ *([0-9]{1,9})", text.strip())
        if not match or not int(match[1]) < int(match[2]) <= MOST_SHARDS:
            raise ValueError(f"{quoted(text)} is not INDEX/COUNT, such as 0/4, with INDEX < COUNT <= {MOST_SHARDS}.")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def all(cls, count: int) -> list[Self]:
        return [cls(index, count) for index in range(count)]

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def rows(self, whole_rows: int) -> int:
        """How many it holds of so many."""
        return (whole_rows + self.count - 1 - self.index) // self.count

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        """Of its part. The first shard holds a scalar, and the others then an empty vector."""
        if not whole:
            return (0,) if self.index else ()
        return self.rows(whole[0]), *whole[1:]

    def spec(self, whole: Spec) -> Spec:
        return Spec(self.shape([size or 0 for size in whole.shape]), whole.dtype)

    def part(self, whole: Array) -> Array:
        """A view of what it holds of an array."""
        if not whole.ndim:
            return whole.reshape(1)[:0] if self.index else whole
        return whole[self.index :: self.count]

    def holds(self, ids: Array) -> Array:
        return ids % self.count == self.index  # type: ignore[no-any-return]

    def local_ids[Ids: (int, Array)](self, ids: Ids) -> Ids:
        """Of rows that it holds."""
        return ids // self.count

    def whole_ids[Ids: (int, Array)](self, local_ids: Ids) -> Ids:
        return local_ids * self.count + self.index  # type: ignore[no-any-return]


WHOLE = Shard(0, 1)  # a server that is on its own


def resize_id(rows: int) -> bytes:
    """What stands for a Resize among the `last_writes` that shards compare, as a Write's `id` does for that."""
    return f"{rows} rows".encode()
