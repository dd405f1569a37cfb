"""The calls that look rows up in tables."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import Array

from ._bags import Bags, bags_of, single_lookup
from ._calls import Tensor
from ._handles import Handle
from ._repeats import Repeats
from ._session import Session
from ._transports.base import Distance


class LookupCalls:
    _session: Session

    def embedding_bags(
        self,
        inputs: Sequence[Any],
        tables: Sequence[Tensor],
        mode: str | Sequence[str] = "sum",
        padding_idx: int | Sequence[int | None] | None = None,
        *,
        timeout: float | None = None,
    ) -> Array:
        """An `embedding_bag` of each input in its table, side by side: (batch size, sum of the tables' widths).

        An input is a (batch size, length) tensor of ids, or a tuple: `(ids, offsets)` or `(ids, offsets,
        per_sample_weights)`. `mode` and `padding_idx` are for all inputs, or lists. `accumulate` takes these same
        arguments by name.
        """
        return look_up(self._session, bags_of(inputs, tables, mode, padding_idx), timeout)


def forward_once_each(session: Session, op: str, arguments: Mapping[str, Any], timeout: float | None) -> Array | None:
    """The output of an embedding or embedding_bag whose repeated rows are worth sending once, and otherwise None."""
    if session.transport.distance is not Distance.NETWORK or type(table := arguments.get("weight")) is not Handle:
        return None
    ids = arguments.get("input")
    if type(ids) is np.ndarray and ids.size * math.prod(table.shape[1:]) * table.dtype.itemsize < LARGE_BYTES:
        return None
    single = single_lookup(op, arguments, is_backward=False)
    return look_up(session, single[0], timeout).reshape(single[1]) if single and Repeats.of(single[0]) else None


def look_up(session: Session, bags: Bags, timeout: float | None) -> Array:
    transport, seconds = session.transport, session.seconds(timeout)
    is_network = transport.distance is Distance.NETWORK
    if is_network and (repeats := Repeats.of(bags)):
        rows = transport.compute(repeats.bags.request(narrow=True), seconds).output
        return repeats.pool(rows, transport.empty(bags.shape, bags.dtype))
    pooled: Array = transport.compute(bags.request(narrow=is_network), seconds).output
    bags.is_valid = True
    return pooled
