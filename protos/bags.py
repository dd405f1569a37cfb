"""How the features of `embedding_bags` lie in its flat inputs, and the quick check that both sides make of those."""

import itertools
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from .errors import InvalidArgument
from .indices import check_below, check_offsets
from .tensors import Array

MODES = "sum", "mean", "max"


def check_sizes(bags: Sequence[int], ids: Sequence[int], has_offsets: Sequence[int], batch_size: int | None) -> None:
    """Of each feature's numbers of bags and of ids."""
    for number, (count, length, has) in enumerate(zip(bags, ids, has_offsets, strict=True)):
        if not (0 <= count < 2**32 and 0 <= length < 2**32):
            raise InvalidArgument(f"sizes[{number}] is {[count, length]}, but both must be from 0 to 2^32 - 1.")
        if batch_size not in (None, count):
            raise InvalidArgument(f"feature {number} has {count} bags, but the batch size is {batch_size}.")
        if not has and (length % count if count else length):
            raise InvalidArgument(f"feature {number} has no offsets, but {length} ids make no {count} equal bags.")


class Spans:
    """Where each feature's ids and offsets start. A feature without offsets has bags of one size."""

    def __init__(
        self, bags: Sequence[int], ids: Sequence[int], has_offsets: Sequence[int], heights: Sequence[int]
    ) -> None:
        self.bags, self.ids, self.has_offsets, self.heights = bags, ids, has_offsets, heights
        *self.first_ids, self.all_ids = itertools.accumulate(ids, initial=0)
        offsets = [count if has else 0 for count, has in zip(bags, has_offsets, strict=True)]
        *self.first_offsets, self.all_offsets = itertools.accumulate(offsets, initial=0)
        self._id_starts = np.array(list(itertools.compress(self.first_ids, ids)), np.int64)
        self._heights = np.array(list(itertools.compress(heights, ids)), np.uint64)
        self._offset_starts = np.array(list(itertools.compress(self.first_offsets, offsets)), np.int64)
        self._lengths = np.array(list(itertools.compress(ids, offsets)), np.int64)

    def ids_of(self, feature: int) -> slice:
        return slice(self.first_ids[feature], self.first_ids[feature] + self.ids[feature])

    def offsets_of(self, feature: int) -> slice:
        return slice(self.first_offsets[feature], self.first_offsets[feature] + self.bags[feature])

    def ids_in(self, feature: int, ids: Array) -> Array:
        """A feature's own: a vector if it has offsets, and else a row for each bag."""
        bags, own = self.bags[feature], ids[self.ids_of(feature)]
        return own if self.has_offsets[feature] else own.reshape(bags, len(own) // max(1, bags))

    def check_lengths(self, ids: int, offsets: int, flat_size: int | None, pooled_size: int) -> None:
        """Of a call's inputs, and of its output if that is flat."""
        for name, length, needed in ("input", ids, self.all_ids), ("offsets", offsets, self.all_offsets):
            if length < needed:
                raise InvalidArgument(f"{name} has {length} elements, but the features' sizes need {needed}.")
        if flat_size is not None and flat_size < pooled_size:
            raise InvalidArgument(f"flat_size is {flat_size}, but the features' sizes need {pooled_size}.")

    def explain(self, ids: Array, offsets: Array, prefix: str = "") -> NoReturn:
        """Why it does not `admit` them."""
        for feature, height in enumerate(self.heights):
            try:
                check_below("ids", self.ids_in(feature, ids), height, f"its table has {height} rows")
                if self.has_offsets[feature]:
                    check_offsets(offsets[self.offsets_of(feature)], self.ids[feature])
            except InvalidArgument as error:
                raise InvalidArgument(f"{prefix}in feature {feature}, {error}") from None
        raise InvalidArgument(f"{prefix}the ids or offsets changed during the call.")

    def admit(self, ids: Array, offsets: Array) -> bool:
        """Whether all of these int64 ids are in their tables, and each feature's offsets rise from 0 within its ids."""
        if self.all_ids:
            highest = np.maximum.reduceat(ids[: self.all_ids].view(np.uint64), self._id_starts)
            if np.count_nonzero(highest >= self._heights):
                return False
        if not self.all_offsets:
            return True
        offsets, starts = offsets[: self.all_offsets], self._offset_starts
        drops = offsets[1:] < offsets[:-1]
        drops[starts[1:] - 1] = False
        overruns = np.maximum.reduceat(offsets, starts) > self._lengths
        return not (np.count_nonzero(drops) or np.count_nonzero(offsets[starts]) or np.count_nonzero(overruns))
