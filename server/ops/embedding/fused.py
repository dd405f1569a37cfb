"""Sums and means over bags by a back end's `BagLoops`, with many features in each launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, BagLoops
from lossd.server.ops.core.stages import grouped, in_parts, row_cost
from lossd.server.ops.core.sums import RowSums
from lossd.server.scheduling.task import Stage

_REALS = np.dtype(np.float32), np.dtype(np.float64)


class Bags(NamedTuple):
    """The first arguments of `BagLoops`."""

    layout: Array
    ids: Array
    offsets: Array
    weights: Array
    pooled: Array


class Piece(NamedTuple):
    """Some of a feature's bags."""

    feature: int
    table: int
    low: int
    high: int


def loops_for(backend: Backend, dtype: np.dtype[Any]) -> BagLoops | None:
    return backend.bag_loops if dtype in _REALS else None


def cost_of_id(width: int, dtype: np.dtype[Any]) -> int:
    """These loops take half the time for a byte that most kernels do."""
    return row_cost(width * dtype.itemsize) // 2


def in_slices(backend: Backend, features: Sequence[tuple[Piece, int]]) -> tuple[list[list[Piece]], int]:
    """Whole features with their costs, cut and grouped for `pooling`."""
    pieces, costs = [], []
    for whole, cost in features:
        bags = whole.high
        for cut in range(cuts := min(bags, -(-cost // backend.slice_bytes))):
            pieces.append(whole if cuts == 1 else whole._replace(low=bags * cut // cuts, high=bags * (cut + 1) // cuts))
            costs.append(cost // cuts)
    return grouped(backend, pieces, costs)


def pooling(loops: BagLoops, bags: Bags, tables: Sequence[Array], parts: Sequence[Sequence[Piece]], cost: int) -> Stage:
    layout, ids, offsets, weights, pooled = bags

    def pool(pieces: Sequence[Piece]) -> None:
        for feature, table, low, high in pieces:
            loops.pool_bags(layout, ids, offsets, weights, pooled, feature, tables[table], low, high)

    return in_parts(pool, parts, cost)


def adding(loops: BagLoops, bags: Bags, parts: Sequence[Sequence[tuple[RowSums, Sequence[int]]]], cost: int) -> Stage:
    """A part has gradients of its own, each with the features that add to it."""
    layout, ids, offsets, weights, upstream = bags

    def add(part: Sequence[tuple[RowSums, Sequence[int]]]) -> None:
        for sums, features in part:
            for feature in features:
                before = sums.count
                room = sums.height, sums.values, sums.rows, sums.index, before, sums.is_indexed
                sums.count = loops.add_bags(layout, ids, offsets, weights, upstream, feature, *room)
                sums.is_indexed = before > 0

    return in_parts(add, parts, cost)
