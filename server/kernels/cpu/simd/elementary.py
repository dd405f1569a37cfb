"""exp, log1p and tanh on vectors of float32 or float64, to within a few units in the last place."""

import math

import numpy as np

from .lanes import Lanes, cast, fma, from_bits, inlined, is_double, maximum, minimum, to_bits, where

_INVERSE_FACTORIALS = np.array([1 / math.factorial(k) for k in range(14)])
_INVERSE_ODDS = np.array([1 / (2 * k + 1) for k in range(11)])
_LN2 = math.log(2)
# ln 2 in two parts. The first has few bits, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


@inlined
def _layout(x: Lanes) -> tuple[int, int]:
    """The number of mantissa bits, and the exponent's bias."""
    return (52, 1023) if is_double(x) else (23, 127)


@inlined
def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """(2ⁿ, p) such that exp(x) = 2ⁿ·(1 + p), for x whose exponential is a normal number."""
    mantissa, bias = _layout(x)
    # Adding this rounds to an integer and leaves n + bias in the sum's lowest bits.
    shifter = 1.5 * (1 << mantissa) + bias
    shifted = fma(x, 1 / _LN2, shifter)
    n = shifted - shifter
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    degree = 13 if is_double(x) else 7
    series = cast(_INVERSE_FACTORIALS[degree], x)
    for k in range(degree - 1, 0, -1):
        series = fma(series, r, _INVERSE_FACTORIALS[k])
    return from_bits(to_bits(shifted) << mantissa), series * r


@inlined
def exp(x: Lanes) -> Lanes:
    """For x ≤ 0 or NaN. Results that would be subnormal are 0."""
    power, rest = _exp_parts(x)
    return where(x < (-708.0 if is_double(x) else -87.0), 0, fma(rest, power, power))


@inlined
def tanh(x: Lanes) -> Lanes:
    # Beyond ±20 the result rounds to ±1. Going through exp(2x) − 1 keeps small results accurate.
    power, rest = _exp_parts(2 * maximum(-20, minimum(20, x)))
    grown = fma(rest, power, power - 1)
    return grown / (grown + 2)


@inlined
def log1p(rest: Lanes) -> Lanes:
    """For finite rest ≥ 0 or NaN."""
    x = 1 + rest
    mantissa, _ = _layout(x)
    # x = 2ⁿ·f with f in [√½, √2), and log f = 2·atanh t.
    n = (to_bits(x) - to_bits(cast(math.sqrt(0.5), x))) >> mantissa
    f = from_bits(to_bits(x) - (n << mantissa))
    t = where(n == 0, rest, f - 1) / (f + 1)
    degree = 10 if is_double(x) else 4
    series = cast(_INVERSE_ODDS[degree], x)
    for k in range(degree - 1, -1, -1):
        series = fma(series, t * t, _INVERSE_ODDS[k])
    return where(x != x, x, fma(cast(n, x), _LN2, 2 * t * series))


@inlined
def weighted(weight: Lanes, value: Lanes) -> Lanes:
    """weight·value, where 0·∞ is 0."""
    return where((weight == 0) & (value == value), 0, weight * value)
