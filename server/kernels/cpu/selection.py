"""The CPU's selection of each row's largest logits: see `Backend.keep_largest`."""

from typing import Any

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from .compiler import kernel
from .simd import tiles
from .simd.lanes import (
    WIDTH,
    Lanes,
    Pointer,
    cast,
    compiled,
    first,
    from_bits,
    inlined,
    is_double,
    load,
    load_before,
    mask_bits,
    some,
    to_bits,
    where,
)

_RUN = 4 * WIDTH  # logits that share a branch


@inlined
def _count(scores: Pointer, end: int, bound: Lanes, may_equal: bool) -> int:
    """Of the scores above a bound, among which NaN is."""
    zero = cast(0, np.int32)
    counts = zero
    for at in range(0, end, WIDTH):
        score = load(scores, at)
        counts += where(score < bound if may_equal else score <= bound, zero, 1)
    count: int = first(tiles.sum_across(counts, tiles.run_at(0, WIDTH)))
    return count


@inlined
def _kth_largest(scores: Pointer, end: int, k: int) -> Lanes:
    """Or a bound that just k scores reach. It is found bit by bit, as an integer that has the order of the floats."""
    found = cast(-np.inf, scores)
    digits, integers = 64 if is_double(found) else 32, to_bits(cast(0, scores))
    sign, key = 1 << (digits - 1), 0
    for digit in range(digits - 1, -1, -1):
        trial = key | 1 << digit
        bound = from_bits(cast(trial ^ sign if trial & sign else ~trial, integers))
        if some(bound != bound):  # which lies beyond the infinity of its sign
            key = key if trial & sign else trial
            continue
        reached = _count(scores, end, bound, True)
        if reached >= k:
            key, found = trial, bound
        if reached == k:
            break
    return found


@compiled
def _trim(scores: NDArray[Any], classes: NDArray[Any], count: int, k: int) -> Any:
    """Move the k best of more scores to the front, in their order. Returns what a later one must exceed."""
    values, end = tiles.elements_of(scores), count + -count % WIDTH
    scores[count:end] = -np.inf
    floor = _kth_largest(values, end, k)
    least, kept = first(floor), 0
    ties = k - (_count(values, end, floor, False) if least < np.inf else 0)
    for at in range(count):
        score = scores[at]
        is_above = (least < np.inf) & (not score <= least)
        is_tied = (not is_above) & (not score < least)
        scores[kept], classes[kept] = score, classes[at]
        kept += is_above | (is_tied & (ties > 0))
        ties -= is_tied
    return least


@inlined
def _above(logits: Pointer, start: int, end: int, floor: Lanes) -> int:
    """A bit for each logit of a run that exceeds the floor, or is NaN. Every one does if the floor is."""
    beaten = 0
    if start + _RUN <= end:
        for lane in range(0, _RUN, WIDTH):
            beaten |= mask_bits(load(logits, start + lane) <= floor) << lane
        return ~beaten
    for lane in range(0, end - start, WIDTH):
        beaten |= mask_bits(load_before(logits, start + lane, end) <= floor) << lane
    return ~beaten & ~(-1 << (end - start))


@compiled
def _is_among(ordered: NDArray[Any], low: int, high: int, wanted: int) -> bool:
    end = high
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ordered[middle] < wanted else (low, middle)
    return low < end and ordered[low] == wanted


def _signature(real: Any) -> Any:
    integers, lists = tiles.array_type(types.int64, 1), (real[:, ::1], types.int64[:, ::1], types.int64[::1], real[::1])
    others = tiles.array_type(types.int64, 2), integers, integers, types.boolean
    return types.void(types.int64, types.int64, tiles.array_type(real, 2), *lists, *others)


@kernel([_signature(types.float32), _signature(types.float64)])
def _keep_largest(
    first_class: int,
    k: int,
    logits: NDArray[Any],
    scores: NDArray[Any],
    classes: NDArray[Any],
    counts: NDArray[Any],
    floors: NDArray[Any],
    ids: NDArray[Any],
    excluded: NDArray[Any],
    ends: NDArray[Any],
    is_last: bool,
) -> None:
    (rows, width), capacity = logits.shape, scores.shape[1]
    for row in range(rows):
        source, count, floor = tiles.elements_of(logits[row]), counts[row], floors[row]
        low, high = (ends[row - 1] if row else 0, ends[row]) if len(ends) else (0, 0)
        for start in range(0, width, _RUN):
            found = _above(source, start, width, cast(floor, source))
            while found:
                column = start + trailing_zeros(found)
                found &= found - 1
                number = ids[row, column] if len(ids) else first_class + column
                if number < 0 or (low < high and _is_among(excluded, low, high, number)):
                    continue
                scores[row, count], classes[row, count] = source[column], number
                count += 1
                if count == capacity:
                    count, floor = k, _trim(scores[row], classes[row], count, k)
        if is_last and count > k:
            count, floor = k, _trim(scores[row], classes[row], count, k)
        elif is_last:
            scores[row, count:k], classes[row, count:k] = -np.inf, -1
        counts[row], floors[row] = count, floor


_NO_IDS, _NONE = np.empty((0, 0), np.int64), np.empty(0, np.int64)


def keep_largest(
    first_class: int,
    k: int,
    *,
    ids: NDArray[Any] = _NO_IDS,
    excluded: NDArray[Any] = _NONE,
    ends: NDArray[Any] = _NONE,
    is_last: bool = False,
    **arrays: NDArray[Any],
) -> None:
    _keep_largest(first_class, k, ids=ids, excluded=excluded, ends=ends, is_last=is_last, **arrays)
