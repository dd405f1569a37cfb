"""The part of a head that a call has: all of its classes, or those of one shard."""

from typing import NamedTuple, Self

import numpy as np

from lossd.protos.shards import WHOLE, Shard
from lossd.protos.tensors import Array
from lossd.server.ops.core.attributes import Attributes


class Part(NamedTuple):
    """Only `linear_weight` and `linear_bias` are the part's. All other inputs and outputs speak of the whole head."""

    shard: Shard
    classes: int  # of the whole head

    @classmethod
    def of(cls, attributes: Attributes, rows: int) -> Self:
        index, count, classes = attributes.get("shard") or (*WHOLE, rows)
        return cls(Shard(index, count), classes)

    @property
    def is_whole(self) -> bool:
        return self.shard == WHOLE

    @property
    def rows(self) -> int:
        return self.shard.rows(self.classes)

    @property
    def columns(self) -> slice:
        """Its own among the whole head's classes."""
        return slice(self.shard.index, None, self.shard.count)

    def local(self, classes: Array) -> Array:
        """The row of each int64 class, or −1 for one that is elsewhere."""
        return classes if self.is_whole else np.where(self.shard.holds(classes), self.shard.local_ids(classes), -1)
