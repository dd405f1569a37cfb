"""Launches depthwise.cu."""

import math

import numpy as np

from lossd.server.kernels.backend import DeviceArray, Window

from .compiler import Source
from .launching import REALS, WARP, Kernels, instance, members, pointer
from .sums import sum_rows

_ROWS = 4  # of a column, for one thread
_PART = 2048  # features, about, that a warp adds up for a tap's gradient

SOURCE = Source(
    "depthwise.cu",
    (
        *[instance("depthwise_planes", real, forward, _ROWS) for real in REALS for forward in (False, True)],
        *[instance("depthwise_filters", real) for real in REALS],
    ),
)


def depthwise(
    kernels: Kernels, window: Window, computes: str, *, images: DeviceArray, filters: DeviceArray, features: DeviceArray
) -> None:
    arrays = list(map(pointer, (images, filters, features)))
    axes = zip(images.shape[3:], features.shape[3:], filters.shape[3:], *window, strict=True)
    sizes = [*features.shape[:3], *[field for axis in axes for field in axis]]
    if computes != "filters":
        forward = computes == "features"
        *planes, height, width = (features if forward else images).shape
        threads = math.prod(planes) * -(-height // _ROWS) * width
        name = instance("depthwise_planes", filters.dtype, forward, _ROWS)
        kernels.launch_threads(name, threads, [*arrays, 0, *sizes, 0, 0, 0])
        return
    count, _, _, height, width = features.shape
    part_lines = -(-_PART // width)
    parts = -(-count * height // part_lines)
    partials = kernels.cupy.empty((filters.size, parts), np.float64)
    integers = *arrays, pointer(partials), *sizes, parts, part_lines, members(width, 4, WARP)
    kernels.launch_teams(instance("depthwise_filters", filters.dtype), partials.size, WARP, integers)
    sum_rows(kernels, partials, filters)
