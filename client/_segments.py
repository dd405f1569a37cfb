"""Sums over runs of picked rows, in NumPy: the client compiles nothing."""

import itertools
from typing import NamedTuple

import numpy as np

from lossd.protos.tensors import Array

_BYTES_AT_ONCE = 512 * 1024  # of picked rows, which then stay in the cache


class Segments(NamedTuple):
    """Term k is factors[k] times row picks[k] of a source. Segment i sums lengths[i] terms from starts[i] on."""

    picks: Array
    factors: Array | None
    starts: Array
    lengths: Array


def sum_segments(source: Array, segments: Segments, out: Array) -> None:
    """Fill a row of `out` for each. Segments of one length are summed together, as the layers of one array."""
    picks, factors, starts, lengths = segments
    if factors is None and len(picks):
        source.take(picks.take(starts, mode="clip"), axis=0, out=out, mode="clip")
        others = np.flatnonzero(lengths != 1)
    else:
        others = np.arange(len(lengths))
    if not len(others):
        return
    others = others[np.argsort(lengths[others])]
    starts, lengths, most_rows = starts[others], lengths[others], max(1, _BYTES_AT_ONCE // out[0].nbytes)
    steps = np.arange(lengths[-1])[:, None]
    for low, high in itertools.pairwise([0, *(np.flatnonzero(np.diff(lengths)) + 1).tolist(), len(lengths)]):
        length = int(lengths[low])
        for first in range(low, high, at_once := max(1, most_rows // max(1, length))):
            part = slice(first, min(high, first + at_once))
            terms = starts[part] + steps[:length]
            rows = source.take(picks[terms], axis=0, mode="clip")
            if factors is not None:
                rows *= factors[terms][..., None]
            out[others[part]] = np.add.reduce(rows)
