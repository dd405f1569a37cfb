"""Backward passes of lookups that are held back, so that they travel together and with the next call of their round."""

import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossd.protos.errors import InvalidArgument, quoted
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import FLOATS, Array

from ._arrays import as_array
from ._bags import OP, Bags, bags_of, single_lookup
from ._concurrency.forks import Origin
from ._handles import Handle, listed
from ._headers import names
from ._repeats import Repeats
from ._transports.base import Distance, Request, Transport

MOST_BYTES = 64 * 1024**2  # that are held, and so that one call then has


@dataclass(eq=False, slots=True)
class Backward:
    """Lookups with their upstream gradient, which is to be added to the gradients of `handles`."""

    bags: Bags
    upstream: Array
    handles: list[Handle]
    sent: Request | None = None  # once it has its tickets. It counts once, however often that is sent.

    def is_valid(self) -> bool:
        """Whether the server will take it."""
        bags, dtype = self.bags, self.bags.dtype
        is_alike = {type(each) is Handle and each.dtype == dtype for each in bags.tables} == {True} and min(
            bags.widths
        ) > 0
        return is_alike and self.upstream.shape == bags.shape and self.upstream.dtype in FLOATS and bags.is_valid

    def for_network(self, transport: Transport) -> "Backward | None":
        """The same with each distinct row's gradient summed here, if that takes fewer bytes."""
        if transport.distance is not Distance.NETWORK or not self.is_valid() or not (repeats := Repeats.of(self.bags)):
            return None
        if repeats.bags.shape[0] * self.bags.dtype.itemsize >= self.upstream.nbytes:  # as its type may be narrower
            return None
        repeats.sum_by_row(self.upstream, summed := transport.empty(repeats.bags.shape, self.bags.dtype))
        return Backward(repeats.bags, summed, self.handles)

    def copied(self, transport: Transport) -> "Backward":
        copy = transport.empty_input(self.upstream.shape, self.upstream.dtype)
        copy[...] = self.upstream
        return Backward(self.bags, copy, self.handles)

    def request(self, transport: Transport) -> Request:
        """Without tickets."""
        chosen = set(map(id, self.handles))
        wanted = tuple([name for name, table in self.bags.named_tables().items() if id(table) in chosen])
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
        handles = list(dict.fromkeys(listed(gradients))) if gradients else trainable
        if not handles or not set(trainable).issuperset(handles):
            raise InvalidArgument(f"{OP}: accumulate adds to tables that were put as trainable, which are {trainable}.")
        return Backward(bags, upstream, handles)
    if not (defer or transport.distance is Distance.NETWORK) or names(gradients) not in ((), ("weight",)):
        return None
    if not (single := single_lookup(op, arguments, is_backward=True)) or not (handles := single[0].trainable()):
        return None
    (bags, shape), upstream = single, as_array("grad_output", grad_output, "float")
    if upstream.shape != shape or upstream.dtype not in FLOATS:
        return None
    is_worth_it = (defer and (transport.distance is not Distance.PROCESS or upstream.nbytes < LARGE_BYTES)) or (
        transport.distance is Distance.NETWORK and Repeats.of(bags)
    )
    return Backward(bags, upstream.reshape(bags.shape), handles) if is_worth_it else None


def merged(several: Sequence[Backward], transport: Transport) -> Backward:
    """As one call, for tables of one type."""
    features, parts = [], []
    for each in several:
        for number, (table, rows) in enumerate(zip(each.bags.tables, each.bags.rows_in(each.upstream), strict=True)):
            if table in each.handles:
                features.append(each.bags.feature(number))
                parts.append(rows)
    bags, types = Bags(features, is_flat=True), {part.dtype for part in parts}
    upstream, size = (
        transport.empty_input(bags.shape, types.pop() if len(types) == 1 else bags.dtype),
        sum(map(np.size, parts)),
    )
    np.concatenate(parts, axis=None, out=upstream[:size], casting="unsafe")
    upstream[size:] = 0
    return Backward(bags, upstream, list(dict.fromkeys(handle for each in several for handle in each.handles)))


class Held:
    """A client's, which its threads share. Each stays here until the server has answered that it has counted."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._passes: list[Backward] = []
        self._lock, self._origin = threading.Lock(), Origin()

    def __bool__(self) -> bool:
        if self._passes and not self._origin.is_here():  # they are the parent's to send
            self._reset()
        return bool(self._passes)

    def add(self, backward: Backward) -> None:
        if not self._origin.is_here():
            self._reset()
        with self._lock:
            self._passes.append(backward)

    def would_overflow(self, backward: Backward) -> bool:
        passes = [*self._passes, backward] if self else [backward]
        return sum([each.upstream.nbytes + each.bags.ids.nbytes for each in passes]) > MOST_BYTES

    def handles(self) -> list[Handle]:
        return [handle for each in list(self._passes) for handle in each.handles] if self else []

    def calls_for(self, handles: Iterable[Handle], transport: Transport) -> list[Backward]:
        """As few as hold all that is for these handles, in the order in which they were held."""
        if not self:
            return []
        wanted = set(handles)
        with self._lock:
            chosen = [each for each in self._passes if not wanted.isdisjoint(each.handles)]
            calls = [each for each in chosen if each.sent]
            unsent = [each for each in chosen if not each.sent]
            for dtype in dict.fromkeys(each.bags.dtype for each in unsent):
                alike = [each for each in unsent if each.bags.dtype == dtype]
                whole = alike[0] if len(alike) == 1 else merged(alike, transport)
                is_summed = len(alike) == 1 and len(whole.bags.tables) > 1
                calls.append(whole if is_summed else whole.for_network(transport) or whole)
            self._passes = [each for each in self._passes if wanted.isdisjoint(each.handles)] + calls
        return calls

    def remove(self, backward: Backward) -> None:
        with self._lock:
            self._passes = [each for each in self._passes if each is not backward]

    def drop(self, handles: Collection[Handle], *, was_sent_along: bool = False) -> None:
        """For handles whose round is over. What `was_sent_along` with the step that ended it has counted."""
        if not self:
            return
        with self._lock:
            for each in self._passes:
                others = [handle for handle in each.handles if handle not in handles]
                if each.sent and len(others) < len(each.handles):
                    for handle in () if was_sent_along else others:
                        handle.is_in_doubt = True
                    others = []
                each.handles = others
            self._passes = [each for each in self._passes if each.handles]
