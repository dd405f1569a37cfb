"""The CPU's loops over a feature's bags: see `BagLoops`."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from .compiler import kernel
from .rows import AHEAD
from .runs import Rows, sum_runs
from .simd import tiles
from .simd.lanes import compiled, prefetch
from .slots import SLOTS_TYPES, assign_slots, find, home_of

_FIRST_ID, _IDS, _FIRST_OFFSET, _BAGS, _START, _STRIDE, _IS_MEAN, _PADDING = range(8)  # the fields of `Feature`


@compiled
def _bags_of(
    feature: NDArray[Any], low: int, high: int, ids: NDArray[Any], offsets: NDArray[Any], weights: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The bounds, ids and weights of the bags from `low` to `high`, without padding."""
    bags, first_offset = feature[_BAGS], feature[_FIRST_OFFSET]
    bounds, size = np.empty(high - low + 1, np.int64), feature[_IDS] // max(bags, 1)
    for bag in range(low, high + 1):
        offset = feature[_IDS] if bag == bags else bag * size if first_offset < 0 else offsets[first_offset + bag]
        bounds[bag - low] = offset
    part = slice(feature[_FIRST_ID] + bounds[0], feature[_FIRST_ID] + bounds[-1])
    bounds -= bounds[0]
    ids, weights = ids[part], weights[:0] if feature[_IS_MEAN] else weights[part]
    if feature[_PADDING] >= 0:
        kept_ids, kept_weights, kept, start = np.empty_like(ids), np.empty_like(weights), 0, 0
        for bag in range(1, len(bounds)):
            for k in range(start, bounds[bag]):
                kept_ids[kept] = ids[k]
                if len(weights):
                    kept_weights[kept] = weights[k]
                kept += ids[k] != feature[_PADDING]
            start, bounds[bag] = bounds[bag], kept
        ids, weights = kept_ids[:kept], kept_weights[:kept]
    return bounds, ids, weights


@compiled
def _rows_of(feature: NDArray[Any], low: int, pooled: NDArray[Any]) -> Rows:
    """Those of its bags from `low` on."""
    step = feature[_STRIDE] * pooled.itemsize
    return Rows(tiles.address_of(pooled) + feature[_START] * pooled.itemsize + low * step, step)


_INTEGERS, _LAYOUT = tiles.array_type(types.int64, 1), tiles.array_type(types.int64, 2)


def _call_types(real: Any, pooled: Any) -> tuple[Any, ...]:
    return _LAYOUT, _INTEGERS, _INTEGERS, tiles.array_type(real, 1), pooled, types.int64


@kernel(
    types.void(*_call_types(real, real[::1]), tiles.array_type(real, 2), types.int64, types.int64)
    for real in (types.float32, types.float64)
)
def pool_bags(
    layout: NDArray[Any],
    ids: NDArray[Any],
    offsets: NDArray[Any],
    weights: NDArray[Any],
    pooled: NDArray[Any],
    number: int,
    table: NDArray[Any],
    low: int,
    high: int,
) -> None:
    feature, width = layout[number], table.shape[1]
    bounds, picks, factors = _bags_of(feature, low, high, ids, offsets, weights)
    source = Rows(tiles.address_of(table), width * table.itemsize)
    sum_runs(width, source, picks, factors, bounds, _rows_of(feature, low, pooled), bounds[:0], np.int64(0))
    for bag in range(high - low if feature[_IS_MEAN] else 0):
        length = bounds[bag + 1] - bounds[bag]
        if length > 1:
            start = feature[_START] + (low + bag) * feature[_STRIDE]
            row, divisor = pooled[start : start + width], pooled.dtype.type(length)
            for at in range(width):
                row[at] /= divisor


@compiled
def _group(ids: NDArray[Any], height: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The distinct ids in order of appearance, each id's number among them from 1 on, and how often each number is."""
    most, size = min(len(ids), height), 2
    while size < 2 * most:
        size *= 2
    is_direct = height <= 4 * size
    index, distinct = np.zeros(height if is_direct else size, np.uint32), np.empty(most + 1, np.int64)
    groups, sizes, count = np.empty(len(ids), np.uint32), np.zeros(most + 1, np.uint32), np.uint32(0)
    for k in range(len(ids)):
        row, upcoming = ids[np.uint64(k)], ids[np.uint64(min(k + 2 * AHEAD, len(ids) - 1))]
        prefetch(tiles.address_of(index) + 4 * (upcoming if is_direct else np.int64(home_of(index, upcoming))))
        at = np.uint64(row) if is_direct else find(index, distinct, row)
        known, distinct[count] = index[at], row
        is_new = np.uint32(known == 0)  # as a number, since a branch on it would often be mispredicted
        count = np.uint32(count + is_new)
        index[at] = groups[np.uint64(k)] = group = np.uint32(known + is_new * count)
        sizes[group] += 1
    return distinct[:count], groups, sizes[: count + 1]


@kernel(
    types.int64(*_call_types(real, tiles.array_type(real, 1)), types.int64, real[:, ::1], *SLOTS_TYPES)
    for real in (types.float32, types.float64)
)
def add_bags(
    layout: NDArray[Any],
    ids: NDArray[Any],
    offsets: NDArray[Any],
    weights: NDArray[Any],
    upstream: NDArray[Any],
    number: int,
    height: int,
    values: NDArray[Any],
    rows: NDArray[Any],
    index: NDArray[Any],
    count: int,
    is_indexed: bool,
) -> int:
    feature, width = layout[number], values.shape[1]
    bounds, targets, own_weights = _bags_of(feature, np.int64(0), feature[_BAGS], ids, offsets, weights)
    distinct, groups, sizes = _group(targets, height)
    slots = np.empty(len(distinct), np.int64)
    total: int = assign_slots(rows, index, count, is_indexed, distinct, slots)

    # A counting sort puts each row's bags side by side, and moves `ends` from the runs' starts to their ends.
    ends = np.zeros(len(sizes), np.int64)
    for group in range(2, len(sizes)):
        ends[group] = ends[group - 1] + sizes[group - 1]
    is_mean, is_weighted = feature[_IS_MEAN], len(own_weights) > 0
    picks = np.empty(len(targets), np.int64)
    factors = np.empty(len(targets) if is_mean or is_weighted else 0, values.dtype)
    for bag in range(len(bounds) - 1):
        for k in range(np.uint64(bounds[bag]), np.uint64(bounds[bag + 1])):
            place = ends[groups[k]]
            picks[np.uint64(place)], ends[groups[k]] = bag, place + 1
            if is_mean or is_weighted:
                factors[place] = own_weights[k] if is_weighted else 1 / (bounds[bag + 1] - bounds[bag])

    source, target = _rows_of(feature, np.int64(0), upstream), Rows(tiles.address_of(values), width * values.itemsize)
    sum_runs(width, source, picks, factors, ends, target, slots if count else slots[:0], count)
    return total
