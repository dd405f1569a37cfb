"""The backward pass of lookups, in a form that can be joined with others and summed by row before it is sent."""

from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.tensors import FLOATS, Array

from ._arrays import as_array
from ._bags import OP, Bags, bags_of, single_lookup
from ._handles import Handle, distinct, listed
from ._headers import names
from ._repeats import Repeats
from ._transports.base import Distance, Request, Transport


@dataclass(eq=False, slots=True)
class Backward:
    """Lookups with their upstream gradient, which is to be added to the gradients of `handles`."""

    bags: Bags
    upstream: Array
    handles: list[Handle]

    @property
    def nbytes(self) -> int:
        return self.upstream.nbytes + self.bags.ids.nbytes

    def is_for(self, keys: Set[Hashable]) -> bool:
        return not keys.isdisjoint([handle.key for handle in self.handles])

    def has_other_tables(self) -> bool:
        """Which it does not add to, and which may be deleted or resized while it is held."""
        return len(self.bags.named_tables()) > len(self.handles)

    def is_valid(self) -> bool:
        """Whether the server will take it."""
        bags, dtype = self.bags, self.bags.dtype
        is_alike = all(type(each) is Handle and each.dtype == dtype for each in bags.tables) and 0 not in bags.widths
        return is_alike and self.upstream.shape == bags.shape and self.upstream.dtype in FLOATS and bags.is_valid

    def for_network(self, transport: Transport) -> "Backward | None":
        """The same with each distinct row's gradient summed here, if that takes fewer bytes."""
        if transport.distance is not Distance.NETWORK or not self.is_valid() or not (repeats := Repeats.of(self.bags)):
            return None
        if repeats.bags.shape[0] * self.bags.dtype.itemsize >= self.upstream.nbytes:  # as its type may be narrower
            return None
        repeats.sum_by_row(self.upstream, summed := transport.empty(repeats.bags.shape, self.bags.dtype))
        return Backward(repeats.bags, summed, self.handles)

    def copied(self, empty: Callable[[tuple[int, ...], np.dtype[Any]], Array]) -> "Backward":
        copy = empty(self.upstream.shape, self.upstream.dtype)
        copy[...] = self.upstream
        return Backward(self.bags, copy, self.handles)

    def request(self, transport: Transport) -> Request:
        """Without tickets."""
        keys = {handle.key for handle in self.handles}
        wanted = tuple(
            [name for name, table in self.bags.named_tables().items() if type(table) is Handle and table.key in keys]
        )
        return self.bags.request(self.upstream, wanted, narrow=transport.distance is Distance.NETWORK)


def backward_of(
    op: str, grad_output: Any, gradients: Any, arguments: dict[str, Any], transport: Transport, *, defer: bool
) -> Backward | None:
    """From the arguments of `accumulate`: of embedding_bags, or of another lookup that could gain by its form."""
    if op == OP and "inputs" in arguments:
        if strangers := sorted(arguments.keys() - {"inputs", "tables", "mode", "padding_idx"}):
            raise InvalidArgument(
                f"{OP}: with inputs, accumulate takes tables, mode and padding_idx; got {quoted(strangers)}."
            )
        bags, upstream = bags_of(**{"tables": None, **arguments}), as_array("grad_output", grad_output, "float")
        trainable = bags.trainable()
        handles = distinct(listed(gradients)) if gradients else trainable
        if not handles or not {each.key for each in trainable}.issuperset(each.key for each in handles):
            raise InvalidArgument(f"{OP}: accumulate adds to tables that were put as trainable, which are {trainable}.")
        return Backward(bags, upstream, handles)
    if not (defer or transport.distance is Distance.NETWORK) or names(gradients) not in ((), ("weight",)):
        return None
    if not (single := single_lookup(op, arguments, is_backward=True)) or not (handles := single[0].trainable()):
        return None
    (bags, shape), upstream = single, as_array("grad_output", grad_output, "float")
    if upstream.shape != shape or upstream.dtype not in FLOATS:
        return None
    return Backward(bags, upstream.reshape(bags.shape), handles) if defer or Repeats.of(bags) else None


def merged(several: Sequence[Backward], transport: Transport) -> Backward:
    """As one call, for tables of one type."""
    features, parts = [], []
    for each in several:
        keys = {handle.key for handle in each.handles}
        for number, (table, rows) in enumerate(zip(each.bags.tables, each.bags.rows_in(each.upstream), strict=True)):
            if type(table) is Handle and table.key in keys:
                features.append(each.bags.feature(number))
                parts.append(rows)
    bags, types = Bags(features, is_flat=True), {part.dtype for part in parts}
    bags.sum_segments = several[0].bags.sum_segments
    upstream = transport.empty_input(bags.shape, types.pop() if len(types) == 1 else bags.dtype)
    size = sum(map(np.size, parts))
    np.concatenate(parts, axis=None, out=upstream[:size], casting="unsafe")
    upstream[size:] = 0
    return Backward(bags, upstream, distinct(handle for each in several for handle in each.handles))
