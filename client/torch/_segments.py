"""The SDK's `sum_segments` by PyTorch's `embedding_bag`, which takes about half of NumPy's time."""

import functools
from typing import Any

import numpy as np
import threadpoolctl
import torch

from lossd.client import _segments
from lossd.client._segments import BLOCK, Segments
from lossd.protos.tensors import Array


def sum_segments(source: Array, segments: Segments, out: Array) -> Array:
    (picks, factors, bounds), lengths = segments, np.diff(segments.bounds)
    is_copy = factors is None and len(picks) == len(lengths) and lengths.all()
    if is_copy or source.itemsize < 4 or not source.flags.writeable:  # PyTorch reads neither of the last two
        return _segments.sum_segments(source, segments, out)
    if not len(long := np.flatnonzero(lengths > BLOCK)):
        return _sums(source, picks, factors, bounds[:-1])

    blocks = np.ones_like(lengths)
    blocks[long] = long_blocks = -(-lengths[long] // BLOCK)
    firsts, starts = _ranges(bounds[:-1], blocks, BLOCK)
    sums = _sums(source, picks, factors, starts)
    sums.take(firsts, axis=0, out=out, mode="clip")
    places, parts = _ranges(firsts[long], long_blocks, 1)
    with np.errstate(over="ignore"):
        out[long] = _sums(sums[parts].astype(np.float64), np.arange(len(parts)), None, places)
    return out


def _ranges(starts: Array, counts: Array, step: int) -> tuple[Array, Array]:
    """Where each range lies among all of them, and those end to end."""
    places = np.cumsum(counts) - counts
    joined = np.repeat(starts - step * places, counts)
    return places, joined + np.arange(0, step * len(joined), step)


def _sums(source: Array, picks: Array, factors: Array | None, starts: Array) -> Array:
    """On this thread alone. Others would then spin for milliseconds, on the cores that carry the call."""
    ids, rows, offsets = map(torch.from_numpy, (picks, source, starts))
    weights = None if factors is None else torch.from_numpy(factors)
    with _openmp().limit(limits=1):
        return torch.nn.functional.embedding_bag(ids, rows, offsets, mode="sum", per_sample_weights=weights).numpy()


@functools.cache
def _openmp() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")
