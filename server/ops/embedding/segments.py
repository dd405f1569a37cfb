"""The one gather and scatter: sums over runs of rows that are picked from a source.

A scatter-add is such a sum too, once its terms are sorted by where they go. That makes it deterministic.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, Launch, Shared
from lossd.server.ops.core.stages import cut, row_cost
from lossd.server.scheduling.task import Stage


@dataclass(frozen=True)
class Segments:
    """Runs of terms, under the names of `Backend.gather_reduce`. Segment i is terms bounds[i] to bounds[i + 1]."""

    bounds: Array
    by_term: dict[str, Array]
    by_segment: dict[str, Array] = field(default_factory=dict)


def gather_reduce(backend: Backend, options: None, **arrays: Any) -> None:
    backend.gather_reduce(**arrays)


def by_segments(
    backend: Backend,
    segments: Segments,
    shared: dict[str, Shared],
    writes: dict[str, Array],
    kernel: Callable[..., None] = gather_reduce,
) -> Stage:
    """Fill a row of each of `writes` for each segment, in slices of about equal work.

    If the segments have `places`, their sums are added to those rows of `out`, an array of the device.
    """
    bounds, out, adds = segments.bounds, writes["out"], "places" in segments.by_segment
    if adds:
        shared, writes = shared | {"out": Shared(out)}, {}
    row_bytes, count = row_cost(out.shape[1] * out.itemsize), len(bounds) - 1
    work, most = int(bounds[-1]) + count, max(1, backend.slice_bytes // row_bytes)
    cuts = [0, count]
    if work > most:
        cuts = np.unique([*np.searchsorted(bounds + np.arange(len(bounds)), range(0, work, most)), count]).tolist()
    parts = list(itertools.starmap(slice, itertools.pairwise(cuts))) if count and out.size else []

    def launch(index: int) -> Launch:
        part = parts[index]
        reads = cut(segments.by_term, slice(bounds[part.start], bounds[part.stop])) | cut(segments.by_segment, part)
        reads["lengths"] = np.diff(bounds[part.start : part.stop + 1])
        return Launch(kernel, None, reads, cut(writes, part), shared, part.stop - part.start, joins=not adds)

    return Stage(len(parts), (work if len(parts) == 1 else most) * row_bytes, launch)


def sort_by(keys: Array, limit: int) -> tuple[Array, Array]:
    """int64 keys below `limit` in order, and where each came from. Equal keys keep their order."""
    shift = len(keys).bit_length()
    if limit << shift >= 2**63:
        order = np.argsort(keys, kind="stable")
        return keys[order], order
    # NumPy sorts plain integers with vector instructions, several times faster than a stable argsort.
    packed = keys << shift | np.arange(len(keys))
    packed.sort()
    return packed >> shift, packed & ((1 << shift) - 1)


def starts_of_runs(*ordered: Array) -> Array:
    """Whether each place differs from the one before it in any of the arrays."""
    starts = np.zeros(len(ordered[0]), bool)
    starts[:1] = True
    for values in ordered:
        starts[1:] |= values[1:] != values[:-1]
    return starts
