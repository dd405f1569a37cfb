"""The one grouped convolution, and its two gradients.

Images are (N, G, C, H, W), filters (G, O, C, KH, KW) and features (N, G, O, H′, W′), for G groups that each
turn C channels into O. Any one of the three can be computed from the other two.
"""

import math
from collections.abc import Iterator
from typing import Any

from lossd.server.kernels import CHANNELS_LAST, Backend, DeviceArray, Window
from lossd.server.ops.core.conversions import convert, converted

from .padding import Margins, grown, interior, padded

_MOST_DIRECT_OUTPUTS = 4  # of a group with one channel; with more, a matrix product is faster
_MOST_TABLED_TERMS = 2**17  # taps times features on an axis, which the loop for channels last keeps in a table
PATCH_SLICES = 2  # the size of a patch matrix, in the back end's slices


def convolve(
    backend: Backend,
    window: Window,
    *,
    filters: DeviceArray,
    images: DeviceArray | None = None,
    grad_features: DeviceArray | None = None,
    features: DeviceArray | None = None,
    grad_images: DeviceArray | None = None,
    grad_filters: DeviceArray | None = None,
) -> None:
    """`filters` and `grad_filters` are contiguous, in the type of the arithmetic. The others need be neither."""
    _, outputs, channels, _, _ = filters.shape
    is_depthwise = channels == 1 and outputs <= _MOST_DIRECT_OUTPUTS
    method = _Direct(backend, window) if is_depthwise else _ByPatches(backend, window)
    if features is not None:
        method.features(images, filters, features)
    if grad_filters is not None:
        method.grad_filters(images, grad_filters, grad_features)
    if grad_images is not None:  # last, since it may lie over the images
        method.grad_images(grad_images, filters, grad_features)


class _Direct:
    """With one channel to a group, a patch matrix would be all copying and no product."""

    def __init__(self, backend: Backend, window: Window) -> None:
        self._backend, self._window = backend, window

    def features(self, images: DeviceArray, filters: DeviceArray, out: DeviceArray) -> None:
        self._run("features", filters.dtype, images=images, filters=filters, features=out)

    def grad_images(self, out: DeviceArray, filters: DeviceArray, features: DeviceArray) -> None:
        self._run("images", filters.dtype, images=out, filters=filters, features=features)

    def grad_filters(self, images: DeviceArray, out: DeviceArray, features: DeviceArray) -> None:
        self._run("filters", out.dtype, images=images, filters=out, features=features)

    def _run(self, computes: str, real: Any, **arrays: DeviceArray) -> None:
        backend, images, (groups, outputs, *_) = self._backend, arrays["images"], arrays["filters"].shape
        is_last = images.strides[1] == images.itemsize and outputs == 1 and groups >= backend.fewest_channels_last
        is_last &= all(
            taps * features <= _MOST_TABLED_TERMS
            for taps, features in zip(arrays["filters"].shape[3:], arrays["features"].shape[3:], strict=True)
        )
        orders = {name: axes if is_last else range(5) for name, axes in CHANNELS_LAST.items()}
        views = {name: array.transpose(*orders[name]) for name, array in arrays.items()}
        out = views.pop(computes)
        dense = {name: converted(backend, view, real) for name, view in views.items()}
        dense[computes] = out if out.flags.c_contiguous and out.dtype == real else backend.xp.empty(out.shape, real)
        restored = {name: array.transpose(*map(orders[name].index, range(5))) for name, array in dense.items()}
        backend.depthwise(self._window, computes, **restored)
        if dense[computes] is not out:
            convert(backend, dense[computes], out)


class _ByPatches:
    """A matrix product with the (G, C·KH·KW, N·rows·W′) patches of a band of rows at a time."""

    def __init__(self, backend: Backend, window: Window) -> None:
        self._backend = backend
        self._xp, self._window, self._band_bytes = backend.xp, window, PATCH_SLICES * backend.slice_bytes
        self._margins: Margins = ((0, 0), (0, 0), (0, 0), *[(each, each) for each in window.padding])

    def features(self, images: DeviceArray, filters: DeviceArray, out: DeviceArray) -> None:
        whole = padded(self._backend, images, self._margins, filters.dtype)
        for patches, band in self._bands(whole, filters, out):
            product = self._backend.batched_matmul(_matrices(filters, 2), _matrices(patches, 4))
            convert(self._backend, product.reshape(band.shape), band)

    def grad_filters(self, images: DeviceArray, out: DeviceArray, features: DeviceArray) -> None:
        whole, total = padded(self._backend, images, self._margins, out.dtype), _matrices(out, 2)
        total[...] = 0
        for patches, band in self._bands(whole, out, features):
            upstream = _matrices(converted(self._backend, band, out.dtype), 2)
            total += self._backend.batched_matmul(upstream, _matrices(patches, 4).swapaxes(1, 2))

    def grad_images(self, out: DeviceArray, filters: DeviceArray, features: DeviceArray) -> None:
        whole = self._xp.zeros(grown(out.shape, self._margins), filters.dtype)
        for patches, band in self._bands(whole, filters, features):
            upstream = _matrices(converted(self._backend, band, filters.dtype), 2)
            terms = self._backend.batched_matmul(_matrices(filters, 2).swapaxes(1, 2), upstream).reshape(patches.shape)
            # Patches overlap, but no two of one tap's elements do.
            for row in range(filters.shape[3]):
                for column in range(filters.shape[4]):
                    tap = patches[:, :, row, column]
                    tap += terms[:, :, row, column]
        convert(self._backend, interior(whole, self._margins), out)

    def _bands(
        self, whole: DeviceArray, filters: DeviceArray, features: DeviceArray
    ) -> Iterator[tuple[DeviceArray, DeviceArray]]:
        """Views of padded images as (G, C, KH, KW, N, rows, W′), with those of features as (G, O, N, rows, W′)."""
        groups, _, channels, *taps = filters.shape
        count, _, _, height, width = features.shape
        by_image, by_group, by_channel, *by_pixel = whole.strides
        by_tap, by_step = (
            [a * b for a, b in zip(by_pixel, each, strict=True)]
            for each in (self._window.dilation, self._window.stride)
        )
        patches = self._xp.lib.stride_tricks.as_strided(
            whole, (groups, channels, *taps, count, height, width), (by_group, by_channel, *by_tap, by_image, *by_step)
        )
        bands = min(height, max(1, math.ceil(patches.nbytes / self._band_bytes)))
        for band in range(bands):
            rows = slice(height * band // bands, height * (band + 1) // bands)
            yield patches[..., rows, :], features.transpose(1, 2, 0, 3, 4)[..., rows, :]


def _matrices(array: DeviceArray, column_axis: int) -> DeviceArray:
    """One matrix for each group. This copies unless the array is contiguous."""
    shape = array.shape
    return array.reshape(shape[0], math.prod(shape[1:column_axis]), math.prod(shape[column_axis:]))
