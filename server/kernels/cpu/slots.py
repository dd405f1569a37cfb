"""Finds rows in a list by a hash table with open addressing: see `Backend.assign_slots`."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from .compiler import kernel
from .simd import tiles
from .simd.lanes import inlined

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, which spreads ids of any stride

SLOTS_TYPES = types.int64[::1], types.int64[::1], types.int64, types.boolean


@inlined
def home_of(index: NDArray[Any], row: int) -> np.uint64:
    """Where the search for a row starts."""
    return (np.uint64(row) * _GOLDEN >> np.uint64(29)) & np.uint64(len(index) - 1)


@inlined
def find(index: NDArray[Any], rows: NDArray[Any], row: int) -> Any:
    """The entry of `index` that holds one more than the row's place in `rows`, or else the 0 where it belongs."""
    at, mask = home_of(index, row), np.uint64(len(index) - 1)
    while index[at] and rows[np.uint64(index[at] - 1)] != row:
        at = (at + np.uint64(1)) & mask
    return at


@kernel([types.int64(*SLOTS_TYPES, tiles.array_type(types.int64, 1), types.int64[::1])])
def assign_slots(
    rows: NDArray[Any], index: NDArray[Any], count: int, is_indexed: bool, distinct: NDArray[Any], slots: NDArray[Any]
) -> int:
    if not count:
        for k in range(len(distinct)):
            rows[k], slots[k] = distinct[k], k
        return len(distinct)
    if not is_indexed:
        index[:] = 0
        for slot in range(count):
            index[find(index, rows, rows[slot])] = slot + 1
    for k, row in enumerate(distinct):
        at = find(index, rows, row)
        if not index[at]:
            rows[count], index[at] = row, count + 1
            count += 1
        slots[k] = index[at] - 1
    return count
