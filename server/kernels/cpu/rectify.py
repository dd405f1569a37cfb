"""The CPU's rectifier: see `Backend.rectify`."""

from typing import Any

import numpy as np
from numba import njit, types
from numpy.typing import NDArray

from . import tiles
from .elementary import weighted
from .lanes import WIDTH, Pointer, cast, inlined, load, store, where
from .tiles import Operand

_RUN = 1024  # elements that are worked on at a time


@inlined
def _spread(slopes: Pointer, slope: NDArray[Any], start: int, length: int, inner: int) -> None:
    """Fill a tile with the slope of each element of a run. It may write a vector past the end."""
    channel, at = start // inner % len(slope), 0
    end = inner - start % inner
    while at < length:
        for place in range(at, min(end, length), WIDTH):
            store(slopes, place, cast(slope[channel], slopes))
        at, end, channel = end, end + inner, channel + 1 if channel + 1 < len(slope) else 0


def _signature(real: Any) -> Any:
    return types.void(*[tiles.OPERAND_TYPE] * 4, tiles.array_type(real, 1), tiles.array_type(real, 2), types.float64)


@njit([_signature(types.float32), _signature(types.float64)], **tiles.KERNEL)
def _rectify(
    input: Operand,
    grad_output: Operand,
    out: Operand,
    slope_terms: Operand,
    slope: NDArray[Any],
    scratch: NDArray[Any],
    threshold: float,
) -> None:
    outer, channels, inner, _ = input[0].shape
    size, is_backward = outer * channels * inner, grad_output[0].size > 0
    values, upstream, slopes = (
        tiles.elements_of(scratch[0]),
        tiles.elements_of(scratch[1]),
        tiles.elements_of(scratch[2]),
    )
    passed, one = upstream if is_backward else values, cast(1, values)
    floor = cast(0.0 if is_backward else threshold, values)
    for start in range(0, size, _RUN):
        length = min(_RUN, size - start)
        run = tiles.run_at(start, length)
        tiles.read(tiles.flat_view_of(input), run, values, 0.0)
        if is_backward:
            tiles.read(tiles.flat_view_of(grad_output), run, upstream, 0.0)
        if len(slope) > 1 or (len(slope) and not start):
            _spread(slopes, slope, start, length, inner if len(slope) > 1 else size)
        for at in range(0, length, WIDTH):
            x, value = load(values, at), load(passed, at)
            if len(slope):
                store(upstream, at, where(x > 0, 0, x * value))
                store(values, at, where(x > 0, value, weighted(load(slopes, at), value)))
            else:
                store(values, at, where((x > threshold) | (x != x), value, floor))
        if out[0].size:
            tiles.write(tiles.flat_view_of(out), run, values, one)
        if slope_terms[0].size:
            tiles.write(tiles.flat_view_of(slope_terms), run, upstream, one)


def rectify(
    threshold: float,
    *,
    input: NDArray[Any],
    slope: NDArray[Any] | None = None,
    grad_output: NDArray[Any] | None = None,
    out: NDArray[Any] | None = None,
    slope_terms: NDArray[Any] | None = None,
) -> None:
    real = np.float64 if input.dtype == np.float64 else np.float32
    operands = map(tiles.operand, (input, grad_output, out, slope_terms))
    _rectify(*operands, np.empty(0, real) if slope is None else slope, np.empty((3, _RUN + WIDTH), real), threshold)
