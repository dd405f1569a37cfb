"""The CPU's depthwise convolution: see `Backend.depthwise`.

A tap meets a rectangle of features and an equal one of pixels. The three directions walk the same
rectangles a row at a time, and differ in which of the three factors they add to.
"""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from lossd.server.kernels.backend import Window

from .compiler import kernel
from .depthwise_last import depthwise_channels_last
from .simd import tiles
from .simd.lanes import WIDTH, Lanes, Pointer, cast, first, fma, inlined, lane_numbers, load, load_strided, store, where

_DIRECTIONS = "features", "images", "filters"
_FEATURES, _IMAGES = 0, 1


@inlined
def _reach(offset: int, stride: int, pixels: int, features: int) -> tuple[int, int]:
    """The range of features on one axis whose tap, at `offset` from their window's corner, is on a pixel."""
    return max(0, -(offset // stride)), min(features, (pixels - 1 - offset) // stride + 1)


@inlined
def _vector(row: Pointer, start: int, stride: int) -> Lanes:
    return load(row, start) if stride == 1 else load_strided(row, start, stride, WIDTH)


@inlined
def _add_scaled(
    target: Pointer, at: int, step: int, source: Pointer, start: int, stride: int, count: int, tap: Any
) -> None:
    if count < WIDTH or step != 1:
        for k in range(count):
            target[at + k * step] += source[start + k * stride] * tap
        return
    # The last vector overlaps the one before it, so it is worked out before that changes.
    last = count - WIDTH
    end = fma(_vector(source, start + last * stride, stride), tap, load(target, at + last))
    for k in range(0, last, WIDTH):
        store(target, at + k, fma(_vector(source, start + k * stride, stride), tap, load(target, at + k)))
    store(target, at + last, end)


@inlined
def _products(features: Pointer, at: int, pixels: Pointer, start: int, stride: int, count: int) -> Lanes:
    """Lanes that add up to the dot product of two rows."""
    if count < WIDTH:
        total = features[at] * pixels[start]
        for k in range(1, count):
            total += features[at + k] * pixels[start + k * stride]
        return where(lane_numbers() == 0, cast(total, features), 0)
    last = count - WIDTH
    end = load(features, at + last) * _vector(pixels, start + last * stride, stride)
    sums = where(cast(lane_numbers(), np.int32) < (-last & (WIDTH - 1)), 0, end)
    for k in range(0, last, WIDTH):
        sums = fma(load(features, at + k), _vector(pixels, start + k * stride, stride), sums)
    return sums


def _signature(real: Any) -> Any:
    return types.void(types.int64, *[tiles.array_type(real, 5)] * 3, *[types.UniTuple(types.int64, 2)] * 3)


@kernel([_signature(types.float32), _signature(types.float64)])
def _depthwise(
    direction: int,
    images: NDArray[Any],
    filters: NDArray[Any],
    features: NDArray[Any],
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
) -> None:
    """Adds to the array that `direction` names."""
    count, groups, outputs, rows, columns = features.shape
    (height, width), (tap_rows, tap_columns) = images.shape[3:], filters.shape[3:]
    x, w, y = tiles.elements_of(images), tiles.elements_of(filters), tiles.elements_of(features)
    for plane in range(count * groups * outputs):
        for i, j in np.ndindex(tap_rows, tap_columns):
            down, right = i * dilation[0] - padding[0], j * dilation[1] - padding[1]
            top, bottom = _reach(down, stride[0], height, rows)
            left, end = _reach(right, stride[1], width, columns)
            if end <= left:
                continue
            tap = (plane % (groups * outputs) * tap_rows + i) * tap_columns + j
            corner, sums = (plane // outputs * height + down) * width + right + left * stride[1], cast(0, w)
            for row in range(top, bottom):
                feature, pixel = (plane * rows + row) * columns + left, corner + row * stride[0] * width
                if direction == _FEATURES:
                    _add_scaled(y, feature, 1, x, pixel, stride[1], end - left, w[tap])
                elif direction == _IMAGES:
                    _add_scaled(x, pixel, stride[1], y, feature, 1, end - left, w[tap])
                else:
                    sums += _products(y, feature, x, pixel, stride[1], end - left)
            if direction > _IMAGES:
                w[tap] += first(tiles.sum_across(sums, tiles.run_at(0, WIDTH)))


def depthwise(window: Window, computes: str, **arrays: NDArray[Any]) -> None:
    if not all(array.flags.c_contiguous for array in arrays.values()):
        depthwise_channels_last(window, computes, **arrays)
        return
    arrays[computes][...] = 0
    _depthwise(_DIRECTIONS.index(computes), arrays["images"], arrays["filters"], arrays["features"], *window)
