"""The CPU's depthwise convolution for arrays whose channels are last in memory, with vectors along those.

Every sum is gathered in registers. A last vector that would be short overlaps the one before it.
"""

import functools
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from lossd.server.kernels.backend import CHANNELS_LAST, Window

from .compiler import kernel
from .simd import tiles
from .simd.lanes import WIDTH, cast, fma, lane_numbers, load, store, where

_SIGNATURES = [
    types.void(
        *[tiles.array_type(real, 5)] * 3, *[tiles.array_type(types.int64, 1), tiles.array_type(types.int64, 2)] * 2
    )
    for real in (types.float32, types.float64)
]


@kernel(_SIGNATURES)
def _gather_planes(
    out: NDArray[Any],
    source: NDArray[Any],
    filters: NDArray[Any],
    row_bounds: NDArray[Any],
    row_terms: NDArray[Any],
    column_bounds: NDArray[Any],
    column_terms: NDArray[Any],
) -> None:
    """The features, or the images' gradient."""
    count, rows, columns, _, channels = out.shape
    target, values, taps = tiles.elements_of(out), tiles.elements_of(source), tiles.elements_of(filters)
    down, across, image_size = tiles.elements_of(row_terms), tiles.elements_of(column_terms), source[:1].size
    for image, row in np.ndindex(count, rows):
        top, bottom = 2 * row_bounds[row], 2 * row_bounds[row + 1]
        for column in range(columns):
            left, right = 2 * column_bounds[column], 2 * column_bounds[column + 1]
            for start in range(0, channels, WIDTH):
                channel, total, i = min(start, channels - WIDTH), cast(0, taps), top
                while i < bottom:
                    line, tap, j = image * image_size + down[i] + channel, down[i + 1] + channel, left
                    while j < right:
                        total = fma(load(values, line + across[j]), load(taps, tap + across[j + 1]), total)
                        j += 2
                    i += 2
                store(target, ((image * rows + row) * columns + column) * channels + channel, total)


@kernel(_SIGNATURES)
def _gather_filters(
    out: NDArray[Any],
    images: NDArray[Any],
    features: NDArray[Any],
    row_bounds: NDArray[Any],
    row_terms: NDArray[Any],
    column_bounds: NDArray[Any],
    column_terms: NDArray[Any],
) -> None:
    """Adds each image's part of the filters' gradient."""
    _, rows, columns, _, channels = out.shape
    target, x, y = tiles.elements_of(out), tiles.elements_of(images), tiles.elements_of(features)
    down, across = tiles.elements_of(row_terms), tiles.elements_of(column_terms)
    for image, row, column in np.ndindex(len(images), rows, columns):
        left, right = 2 * column_bounds[column], 2 * column_bounds[column + 1]
        for start in range(0, channels, WIDTH):
            channel, total = min(start, channels - WIDTH), cast(0, x)
            for i in range(2 * row_bounds[row], 2 * row_bounds[row + 1], 2):
                pixel = image * images[0].size + down[i] + channel
                feature, line, j = image * features[0].size + down[i + 1] + channel, cast(0, x), left
                while j < right:
                    line = fma(load(x, pixel + across[j]), load(y, feature + across[j + 1]), line)
                    j += 2
                total += line
            at = (row * columns + column) * channels + channel
            store(target, at, load(target, at) + where(lane_numbers() < start - channel, 0, total))


@functools.lru_cache(maxsize=12)
def _terms(
    computes: str, sizes: tuple[int, ...], steps: tuple[int, ...], stride: int, padding: int, dilation: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """On one axis: where each result's terms begin, and the offsets of each term's two factors.

    `sizes` and `steps` are the lengths and strides of the images, the filters and the features.
    """
    taps, features = (each.ravel() for each in np.indices(sizes[1:]))
    pixels = features * stride + taps * dilation - padding
    places = np.stack([pixels, taps, features])[:, (pixels >= 0) & (pixels < sizes[0])]
    result, *factors = _ROLES[computes]
    places = places[:, np.argsort(places[result], kind="stable")]
    offsets = np.stack([places[each] * steps[each] for each in factors], axis=1)
    return np.searchsorted(places[result], np.arange(sizes[result] + 1)), offsets


_ROLES = {"features": (2, 0, 1), "images": (0, 2, 1), "filters": (1, 0, 2)}  # the result's place, and its factors'


def depthwise_channels_last(window: Window, computes: str, **arrays: NDArray[Any]) -> None:
    ordered = [arrays[name].transpose(axes) for name, axes in CHANNELS_LAST.items()]
    tables: list[NDArray[Any]] = []
    for axis, options in enumerate(zip(*window, strict=True), 1):
        sizes, steps = zip(
            *[(array.shape[axis], array[:1, :1, : 1 if axis == 2 else None].size) for array in ordered], strict=True
        )
        tables += _terms(computes, sizes, steps, *options)
    out, *factors = (ordered[place] for place in _ROLES[computes])
    if computes == "filters":
        out[...] = 0
    (_gather_filters if computes == "filters" else _gather_planes)(out, *factors, *tables)
