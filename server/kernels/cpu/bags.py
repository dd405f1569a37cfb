"""The CPU's loops over a feature's bags: see `BagLoops`. Both sum runs of picked rows, in registers."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from .compiler import kernel
from .gather import BLOCK
from .simd import tiles
from .simd.lanes import (
    WIDTH,
    Pointer,
    cast,
    compiled,
    fma,
    inlined,
    is_null,
    load,
    load_before,
    pointer_to,
    prefetch,
    store,
    store_before,
)
from .slots import SLOTS_TYPES, assign_slots, find, home_of

_FIRST_ID, _IDS, _FIRST_OFFSET, _BAGS, _START, _STRIDE, _IS_MEAN, _PADDING = range(8)  # the fields of `Feature`
_AHEAD = 12  # rows that are on their way from memory


class _Terms(NamedTuple):
    """Term k is factors[k] times the `width` elements at `address` + picks[k]·`stride_bytes`."""

    address: int
    stride_bytes: int
    row_bytes: int
    width: int
    picks: Pointer
    factors: Pointer  # null for ones
    last: int


@inlined
def _term(terms: _Terms, k: int, at: int) -> tuple[Pointer, Any]:
    if not at:
        tiles.prefetch_bytes(
            terms.address + terms.picks[min(k + _AHEAD, terms.last)] * terms.stride_bytes, terms.row_bytes
        )
    row = pointer_to(terms.address + terms.picks[k] * terms.stride_bytes, terms.factors)
    return row, cast(1, row) if is_null(terms.factors) else cast(terms.factors[k], row)


@inlined
def _sum_block(terms: _Terms, start: int, end: int, out: Pointer) -> None:
    zero, width, at = cast(-0.0 if start < end else 0.0, out), terms.width, 0
    while at + 4 * WIDTH <= width:
        a = b = c = d = zero
        for k in range(start, end):
            row, factor = _term(terms, k, at)
            a, b = fma(load(row, at), factor, a), fma(load(row, at + WIDTH), factor, b)
            c, d = fma(load(row, at + 2 * WIDTH), factor, c), fma(load(row, at + 3 * WIDTH), factor, d)
        store(out, at, a)
        store(out, at + WIDTH, b)
        store(out, at + 2 * WIDTH, c)
        store(out, at + 3 * WIDTH, d)
        at += 4 * WIDTH
    while at < width:
        a = zero
        for k in range(start, end):
            row, factor = _term(terms, k, at)
            a = fma(load_before(row, at, width), factor, a)
        store_before(out, at, width, a)
        at += WIDTH


@compiled
def _sum_blocks(terms: _Terms, start: int, end: int, out: Pointer, exact: Pointer) -> None:
    width = terms.width
    for block in range(start, end, BLOCK):
        _sum_block(terms, block, min(block + BLOCK, end), out)
        for at in range(0, width, WIDTH):
            part = cast(load_before(out, at, width), exact)
            store(exact, at, part + load(exact, at) if block > start else part)
    for at in range(0, width, WIDTH):
        store_before(out, at, width, cast(load(exact, at), out))


@inlined
def _sum(terms: _Terms, start: int, end: int, out: Pointer, exact: Pointer) -> None:
    if end - start > BLOCK:
        _sum_blocks(terms, start, end, out, exact)
    else:
        _sum_block(terms, start, end, out)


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
def _keep(*arrays: Any) -> None:
    """Numba frees an array after its last use by name, which pointers into it do not count as."""


_INTEGERS, _LAYOUT = tiles.array_type(types.int64, 1), tiles.array_type(types.int64, 2)


def _call_types(real: Any) -> tuple[Any, ...]:
    return _LAYOUT, _INTEGERS, _INTEGERS, tiles.array_type(real, 1), tiles.array_type(real, 1), types.int64


@kernel(
    types.void(*_call_types(real), tiles.array_type(real, 2), types.int64, types.int64)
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
    feature, width, itemsize = layout[number], table.shape[1], table.itemsize
    bounds, picks, factors = _bags_of(feature, low, high, ids, offsets, weights)
    row_bytes, step, wide = width * itemsize, feature[_STRIDE] * itemsize, np.empty(width + WIDTH)
    source, exact = tiles.address_of(table), tiles.elements_of(wide)
    terms = _Terms(
        source, row_bytes, row_bytes, width, tiles.elements_of(picks), tiles.elements_of(factors), len(picks) - 1
    )
    for row in picks[:_AHEAD]:
        tiles.prefetch_bytes(source + row * row_bytes, row_bytes)
    address, is_mean = tiles.address_of(pooled) + feature[_START] * itemsize + low * step, feature[_IS_MEAN]
    for bag in range(high - low):
        start, end, out = bounds[bag], bounds[bag + 1], pointer_to(address + bag * step, table)
        tiles.prefetch_bytes(address + (bag + _AHEAD // 2) * step, row_bytes)
        _sum(terms, start, end, out, exact)
        if is_mean and end - start > 1:
            for at in range(0, width, WIDTH):
                store_before(out, at, width, load_before(out, at, width) / (end - start))
    _keep(picks, factors, wide)


@compiled
def _group(ids: NDArray[Any], height: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The distinct ids in order of appearance, the place of each id among them, and where each one's run starts."""
    most, size = min(len(ids), height), 2
    while size < 2 * most:
        size *= 2
    is_direct = height <= 4 * size
    index, distinct = np.zeros(height if is_direct else size, np.uint32), np.empty(most + 1, np.int64)
    groups, starts, count = np.empty(len(ids), np.uint32), np.zeros(most + 1, np.uint32), 0
    for k, row in enumerate(ids):
        upcoming = ids[min(k + 2 * _AHEAD, len(ids) - 1)]
        prefetch(tiles.address_of(index) + 4 * (upcoming if is_direct else np.int64(home_of(index, upcoming))))
        at = np.uint64(row) if is_direct else find(index, distinct, row)
        is_new, distinct[count] = index[at] == 0, row
        count += is_new
        index[at] = group = np.uint32(count if is_new else index[at])
        groups[k] = group - 1
        starts[group] += 1
    for number in range(count):
        starts[number + 1] += starts[number]
    return distinct[:count], groups, starts


@kernel(
    types.int64(*_call_types(real), types.int64, real[:, ::1], *SLOTS_TYPES) for real in (types.float32, types.float64)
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
    feature, width, itemsize = layout[number], values.shape[1], values.itemsize
    bounds, targets, own_weights = _bags_of(feature, 0, feature[_BAGS], ids, offsets, weights)
    distinct, groups, ends = _group(targets, height)
    slots = np.empty(len(distinct), np.int64)
    total: int = assign_slots(rows, index, count, is_indexed, distinct, slots)

    # A counting sort puts each row's bags side by side, and moves `ends` from the runs' starts to their ends.
    is_mean, is_weighted = feature[_IS_MEAN], len(own_weights) > 0
    picks = np.empty(len(targets), np.int64)
    factors = np.empty(len(targets) if is_mean or is_weighted else 0, values.dtype)
    for bag in range(len(bounds) - 1):
        for k in range(bounds[bag], bounds[bag + 1]):
            place = ends[groups[k]]
            picks[place], ends[groups[k]] = bag, place + 1
            if is_mean or is_weighted:
                factors[place] = own_weights[k] if is_weighted else 1 / (bounds[bag + 1] - bounds[bag])

    source, row_bytes = tiles.address_of(upstream) + feature[_START] * itemsize, width * itemsize
    step, wide, narrow = feature[_STRIDE] * itemsize, np.empty(width + WIDTH), np.empty(width + WIDTH, values.dtype)
    terms = _Terms(source, step, row_bytes, width, tiles.elements_of(picks), tiles.elements_of(factors), len(picks) - 1)
    exact, tile, first_row, end = tiles.elements_of(wide), tiles.elements_of(narrow), tiles.address_of(values), 0
    for group, slot in enumerate(slots):
        start, end, out = end, int(ends[group]), pointer_to(first_row + slot * row_bytes, values)
        tiles.prefetch_bytes(first_row + slots[min(group + _AHEAD, len(slots) - 1)] * row_bytes, row_bytes)
        _sum(terms, start, end, out if slot >= count else tile, exact)
        if slot < count:
            for at in range(0, width, WIDTH):
                store_before(out, at, width, load_before(out, at, width) + load_before(tile, at, width))
    _keep(picks, factors, wide, narrow)
    return total
