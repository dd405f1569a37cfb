"""Sums over runs of picked rows, in NumPy: the client compiles nothing."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lossd.protos.tensors import Array

BLOCK = 64  # terms that are summed in their own type before the sum moves on in float64

_BYTES_AT_ONCE = 512 * 1024  # of picked rows, which then stay in the cache


class Segments(NamedTuple):
    """Term k is factors[k] times row picks[k] of a source. Segment i sums the terms from bounds[i] to bounds[i + 1]."""

    picks: Array
    factors: Array | None
    bounds: Array


type SumSegments = Callable[[Array, Segments, Array], Array]


@np.errstate(all="ignore")  # NaN and inf are results
def sum_segments(source: Array, segments: Segments, out: Array) -> Array:
    """A row for each, in `out` or in a new array like it. Those of one length are summed as the layers of one array."""
    picks, factors, bounds = segments
    starts, lengths = bounds[:-1], np.diff(bounds)
    if factors is None and len(picks):
        source.take(picks.take(starts, mode="clip"), axis=0, out=out, mode="clip")
        others = np.flatnonzero(lengths != 1)
    else:
        others = np.arange(len(lengths))
    if not len(others):
        return out
    others = others[np.argsort(lengths[others])]
    starts, lengths, most_rows = starts[others], lengths[others], max(1, _BYTES_AT_ONCE // out[0].nbytes)
    steps = np.arange(lengths[-1])[:, None]
    for low, high in itertools.pairwise([0, *(np.flatnonzero(np.diff(lengths)) + 1).tolist(), len(lengths)]):
        length = int(lengths[low])
        for first in range(low, high, at_once := max(1, most_rows // max(1, length))):
            part = slice(first, min(high, first + at_once))
            terms = starts[part] + steps[:length]
            if length <= BLOCK:
                out[others[part]] = np.add.reduce(_rows(source, segments, terms))
            else:
                out[others[part]] = _sum_in_blocks(source, segments, terms, most_rows)
    return out


def _rows(source: Array, segments: Segments, terms: Array) -> Array:
    rows: Array = source.take(segments.picks[terms], axis=0, mode="clip")
    if segments.factors is not None:
        rows *= segments.factors[terms][..., None]
    return rows


def _sum_in_blocks(source: Array, segments: Segments, terms: Array, most_rows: int) -> Array:
    total, at_once = np.zeros((terms.shape[1], source.shape[1])), max(BLOCK, most_rows)
    for start in range(0, len(terms), at_once):
        rows = _rows(source, segments, terms[start : start + at_once])
        whole = len(rows) - len(rows) % BLOCK
        blocks = np.add.reduce(rows[:whole].reshape(BLOCK, whole // BLOCK, *total.shape))
        total += np.add.reduce(blocks, dtype=np.float64) + np.add.reduce(rows[whole:])
    return total
