"""The CPU's rectifier: see `Backend.rectify`."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from lossd.server.kernels.backend import arithmetic_type

from .compiler import kernel
from .simd import tiles
from .simd.elementary import weighted
from .simd.lanes import WIDTH, Pointer, cast, inlined, load, store, where
from .simd.tiles import Operand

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


@kernel([_signature(types.float32), _signature(types.float64)])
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
    x_view, g_view = tiles.flat_view_of(input), tiles.flat_view_of(grad_output)
    out_view, terms_view = tiles.flat_view_of(out), tiles.flat_view_of(slope_terms)
    first, second, slopes = tiles.elements_of(scratch[0]), tiles.elements_of(scratch[1]), tiles.elements_of(scratch[2])
    kink, floor = cast(threshold, first), cast(0.0 if is_backward else threshold, first)
    for start in range(0, size, _RUN):
        run = tiles.run_at(start, min(_RUN, size - start))
        values = tiles.fetch(x_view, run, first)
        passed = tiles.fetch(g_view, run, second) if is_backward else values
        results, terms = tiles.stand_in(out_view, run, first), tiles.stand_in(terms_view, run, second)
        if len(slope) == 0:
            for at in range(0, run.end, WIDTH):
                x = load(values, at)
                store(results, at, where(x <= kink, floor, load(passed, at)))
        else:
            if len(slope) > 1 or start == 0:
                _spread(slopes, slope, start, run.classes, inner if len(slope) > 1 else size)
            for at in range(0, run.end, WIDTH):
                x, value = load(values, at), load(passed, at)
                if terms_view.address:
                    store(terms, at, where(x > 0, 0, x * value))
                store(results, at, where(x > 0, value, weighted(load(slopes, at), value)))
        tiles.deliver(out_view, run, first)
        tiles.deliver(terms_view, run, second)


def rectify(
    threshold: float,
    *,
    input: NDArray[Any],
    slope: NDArray[Any] | None = None,
    grad_output: NDArray[Any] | None = None,
    out: NDArray[Any] | None = None,
    slope_terms: NDArray[Any] | None = None,
) -> None:
    real = arithmetic_type(input.dtype)
    operands = map(tiles.operand, (input, grad_output, out, slope_terms))
    _rectify(*operands, np.empty(0, real) if slope is None else slope, np.empty((3, _RUN + WIDTH), real), threshold)
