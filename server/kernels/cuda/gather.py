"""Launches gather.cu: on the chunks of long segments, and then on the segments."""

import numpy as np

from lossd.server.kernels.backend import DeviceArray

from .compiler import Source
from .launching import FORMATS, Kernels, flat, instance, pointer, run_length, run_lengths

_CHUNK = 128  # terms. It fixes how sums round, so it must not depend on the batch.

SOURCE = Source(
    "gather.cu",
    tuple(instance("gather_reduce", *each, maximum) for each in run_lengths(FORMATS) for maximum in (False, True)),
)


def gather_reduce(
    kernels: Kernels,
    *,
    source: DeviceArray,
    rows: DeviceArray,
    lengths: DeviceArray,
    out: DeviceArray,
    factors: DeviceArray | None = None,
    divisors: DeviceArray | None = None,
    maximum: bool = False,
    winners: DeviceArray | None = None,
    places: DeviceArray | None = None,
) -> None:
    cupy, width, windows = kernels.cupy, out.shape[1], len(rows) // _CHUNK
    ends, partials = cupy.cumsum(lengths), cupy.empty((windows, width), np.float64)
    partial_winners = cupy.empty((windows, width), np.int64) if maximum else None
    others = rows, ends, places, factors, divisors, winners, partials, partial_winners
    integers = pointer(source), *flat(out), *map(pointer, others), len(lengths), width, _CHUNK
    length = run_length(width, source, out)
    name = instance("gather_reduce", source.dtype, length, maximum)
    kernels.launch_threads(name, windows * width // length, [*integers, windows])
    kernels.launch_threads(name, len(lengths) * width // length, [*integers, 0])
