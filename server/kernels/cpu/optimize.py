"""The CPU's optimizer step and gradient norm: see `Backend.optimize` and `Backend.squared_norm`."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from lossd.server.kernels.backend import Update

from .compiler import kernel
from .simd import tiles
from .simd.lanes import WIDTH, Pointer, cast, first, fma, inlined, is_null, load_before, sqrt, store_before, where

_ROWS = tiles.array_type(types.int64, 1)
_UPDATE = types.NamedUniTuple(types.float64, len(Update._fields), Update)
_ALL = np.zeros(1, np.int64)  # as `rows`, of a matrix that is reshaped to one row


@inlined
def _update_vector(update: Update, arrays: tuple[Pointer, ...], at: int, end: int) -> None:
    values, grads, firsts, seconds, highests = arrays
    value, grad = load_before(values, at, end), load_before(grads, at, end) * update.scale
    store_before(grads, at, end, cast(0, grads))
    if update.decay:
        grad = fma(value, update.decay, grad)
    step = grad
    if not is_null(firsts):
        mean = fma(load_before(firsts, at, end), update.first_keep, grad * update.first_gain)
        store_before(firsts, at, end, mean)
        step = fma(grad, update.of_grad, mean * update.of_first) if update.of_grad else mean * update.of_first
    if not is_null(seconds):
        square = fma(load_before(seconds, at, end), update.second_keep, grad * update.second_gain * grad)
        store_before(seconds, at, end, square)
        if not is_null(highests):
            highest = load_before(highests, at, end)
            square = where((highest > square) | (highest != highest), highest, square)
            store_before(highests, at, end, square)
        step = step / fma(sqrt(square), update.root_scale, update.eps)
    store_before(values, at, end, fma(step, -update.rate, value * update.shrink))


@kernel([types.void(_UPDATE, *[real[:, ::1]] * 5, _ROWS) for real in (types.float32, types.float64)])
def _optimize(
    update: Update,
    value: NDArray[Any],
    grad: NDArray[Any],
    mean: NDArray[Any],
    square: NDArray[Any],
    highest: NDArray[Any],
    rows: NDArray[Any],
) -> None:
    at_start = tiles.elements_of
    arrays = at_start(value), at_start(grad), at_start(mean), at_start(square), at_start(highest)
    width = value.shape[1]
    for k, row in enumerate(rows):
        for array in value, grad, mean, square:
            if array.size:
                tiles.prefetch_row(tiles.real_view_of(array), rows[min(k + tiles.ROWS_AHEAD, len(rows) - 1)], width)
        end = (row + 1) * width
        for at in range(row * width, end, WIDTH):
            _update_vector(update, arrays, at, end)


def optimize(update: Update, *, value: NDArray[Any], rows: NDArray[Any] | None = None, **others: NDArray[Any]) -> None:
    arrays = [value, *[others.get(name, value[:0]) for name in ("grad", "first", "second", "highest")]]
    if rows is None:
        arrays, rows = [array.reshape(1, -1) for array in arrays], _ALL
    _optimize(Update(*map(float, update)), *arrays, rows)


@kernel([types.float64(tiles.array_type(real, 2), _ROWS) for real in (types.float32, types.float64)])
def _squared_norm(source: NDArray[Any], rows: NDArray[Any]) -> Any:
    width = source.shape[1]
    run, total = tiles.run_at(0, width), cast(0, np.float64)
    for k, row in enumerate(rows):
        tiles.prefetch_row(tiles.real_view_of(source), rows[min(k + tiles.ROWS_AHEAD, len(rows) - 1)], width)
        values = tiles.elements_of(source[row])
        for at in range(0, width, WIDTH):
            value = cast(load_before(values, at, width), total)
            if at + WIDTH > width:
                value = tiles.padded(value, run, at, 0.0)
            total = fma(value, value, total)
    return first(tiles.sum_across(total, run))


def squared_norm(*, source: NDArray[Any], out: NDArray[Any], rows: NDArray[Any] | None = None) -> None:
    out[0] = _squared_norm(source.reshape(1, -1), _ALL) if rows is None else _squared_norm(source, rows)
