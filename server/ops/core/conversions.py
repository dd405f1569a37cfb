"""Copies between float types. NumPy's own are several times slower on 16-bit floats."""

import math
from typing import Any

import numpy as np

from lossd.server.kernels import Backend, DeviceArray


def convert(backend: Backend, source: DeviceArray, out: DeviceArray) -> None:
    """out[...] = source, for arrays of one shape with any strides."""
    if source.dtype == out.dtype or min(source.itemsize, out.itemsize) > 2 or not out.size:
        out[...] = source
        return
    xp = backend.xp
    dense = out if out.flags.c_contiguous else xp.empty(out.shape, out.dtype)
    # A rectifier without a floor changes nothing but the type.
    backend.rectify(-math.inf, input=xp.ascontiguousarray(source).reshape(-1, 1, 1), out=dense.reshape(-1, 1, 1))
    if dense is not out:
        out[...] = dense


def converted(backend: Backend, array: DeviceArray, dtype: np.dtype[Any]) -> DeviceArray:
    """A contiguous array of that type, which is `array` itself if that will do."""
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    out = backend.xp.empty(array.shape, dtype)
    convert(backend, array, out)
    return out
