"""The four stored float formats, and their conversion to and from the types that arithmetic uses.

Numba has no 16-bit floats, so those are held as bit patterns.
"""

import ml_dtypes
import numpy as np

from .lanes import (
    Lanes,
    cast,
    converts_halves,
    from_bits,
    inlined,
    minimum,
    narrow_to_halves,
    to_bits,
    where,
    widen_halves,
)

FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = range(4)
FORMATS = {
    np.dtype(np.float64): FLOAT64,
    np.dtype(np.float32): FLOAT32,
    np.dtype(np.float16): FLOAT16,
    np.dtype(ml_dtypes.bfloat16): BFLOAT16,
}

_REBIAS = (127 - 15) << 23  # between the exponent fields of float32 and float16
_HALF_SMALLEST_NORMAL = 2.0**-14


@inlined
def unchanged(value: Lanes) -> Lanes:
    return value


@inlined
def to_float64(value: Lanes) -> Lanes:
    return cast(value, np.float64)


@inlined
def to_float32(value: Lanes) -> Lanes:
    return cast(value, np.float32)


@inlined
def from_bfloat16(stored: Lanes) -> Lanes:
    return from_bits(cast(stored, np.int32) << 16)


@inlined
def to_bfloat16(value: Lanes) -> Lanes:
    bits = to_bits(to_float32(value))
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return cast(where(value != value, 0x7FC0, nearest_even), np.int16)


@inlined
def from_float16(stored: Lanes) -> Lanes:
    if converts_halves():
        return widen_halves(stored)
    bits = cast(stored, np.int32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = to_bits(cast(magnitude, np.float32) * 2.0**-24)
    widened = where(magnitude < 0x400, subnormal, where(magnitude > 0x7BFF, normal + _REBIAS, normal))
    return from_bits(widened | ((bits & 0x8000) << 16))


@inlined
def to_float16(value: Lanes) -> Lanes:
    if converts_halves():
        return narrow_to_halves(to_float32(value))
    bits = to_bits(to_float32(value))
    magnitude = bits & 0x7FFFFFFF
    size = from_bits(magnitude)
    nearest_even = minimum((magnitude - _REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13, 0x7C00)
    # In [0.5, 1) a float32's last place is a subnormal float16's, so this addition does the rounding.
    subnormal = to_bits(size + 0.5) & 0x7FF
    narrowed = where(size != size, 0x7E00, where(size < _HALF_SMALLEST_NORMAL, subnormal, nearest_even))
    return cast(narrowed | ((bits >> 16) & 0x8000), np.int16)
