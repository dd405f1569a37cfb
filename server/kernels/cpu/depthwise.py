"""The CPU's depthwise convolution: see `Backend.depthwise`.

A tap meets a rectangle of features and an equal one of pixels. The three directions walk the same
rectangles a row at a time, and differ in which of the three factors they add to. Vectors run along a row,
or along the channels if those are last in memory.
"""

from typing import Any

import numpy as np
from numba import njit, types
from numpy.typing import NDArray

from ..backend import CHANNELS_LAST, Window
from . import tiles
from .lanes import WIDTH, Lanes, Pointer, cast, first, fma, inlined, lane_numbers, load, load_strided, store, where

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


@njit([_signature(types.float32), _signature(types.float64)], **tiles.KERNEL)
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


@inlined
def _add_products(target: Pointer, at: int, a: Pointer, a_at: int, b: Pointer, b_at: int, count: int) -> None:
    """For WIDTH or more elements. The last vector is as in `_add_scaled`."""
    last = count - WIDTH
    end = fma(load(a, a_at + last), load(b, b_at + last), load(target, at + last))
    for k in range(0, last, WIDTH):
        store(target, at + k, fma(load(a, a_at + k), load(b, b_at + k), load(target, at + k)))
    store(target, at + last, end)


@njit([_signature(types.float32), _signature(types.float64)], **tiles.KERNEL)
def _channels_last(
    direction: int,
    images: NDArray[Any],
    filters: NDArray[Any],
    features: NDArray[Any],
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
) -> None:
    """As `_depthwise`, on arrays that are transposed by CHANNELS_LAST."""
    count, rows, columns, _, channels = features.shape
    (height, width), (tap_rows, tap_columns) = images.shape[1:3], filters.shape[1:3]
    x, w, y = tiles.elements_of(images), tiles.elements_of(filters), tiles.elements_of(features)
    row_sums = np.zeros(channels, filters.dtype)
    sums = tiles.elements_of(row_sums)
    for image, row, i, j in np.ndindex(count, rows, tap_rows, tap_columns):
        down, right = row * stride[0] + i * dilation[0] - padding[0], j * dilation[1] - padding[1]
        if not 0 <= down < height:
            continue
        tap, (left, end) = (i * tap_columns + j) * channels, _reach(right, stride[1], width, columns)
        for column in range(left, end):
            feature = ((image * rows + row) * columns + column) * channels
            pixel = ((image * height + down) * width + column * stride[1] + right) * channels
            if direction == _FEATURES:
                _add_products(y, feature, x, pixel, w, tap, channels)
            elif direction == _IMAGES:
                _add_products(x, pixel, y, feature, w, tap, channels)
            else:
                _add_products(sums, 0, y, feature, x, pixel, channels)
        if direction > _IMAGES:
            for channel in range(channels):
                w[tap + channel] += row_sums[channel]
                row_sums[channel] = 0


def depthwise(window: Window, computes: str, **arrays: NDArray[Any]) -> None:
    arrays[computes][...] = 0
    if all(array.flags.c_contiguous for array in arrays.values()):
        kernel, ordered = _depthwise, [arrays[name] for name in CHANNELS_LAST]
    else:
        kernel, ordered = _channels_last, [arrays[name].transpose(axes) for name, axes in CHANNELS_LAST.items()]
    kernel(_DIRECTIONS.index(computes), *ordered, *window)
