"""The CPU's optimizer step and gradient norm: see `Backend.optimize` and `Backend.squared_norm`."""

import functools
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from lossd.server.kernels.backend import Update

from .compiler import kernel
from .rows import AHEAD, for_usual_widths, itemsize_of
from .simd import tiles
from .simd.lanes import (
    WIDTH,
    Lanes,
    Pointer,
    cast,
    first,
    fma,
    inlined,
    is_null,
    load_before,
    maximum,
    pointer_to,
    prefetch,
    sqrt,
    store_before,
    where,
)

_ROWS = tiles.array_type(types.int64, 1)
_NO_ROWS = np.empty(0, np.int64)
_LEFT_OUT = {itemsize: np.empty((0, 0), f"f{itemsize}") for itemsize in (4, 8)}


@inlined
def _update_vector(update: Update, arrays: tuple[Pointer, ...], grad: Lanes, at: int, end: int) -> None:
    values, firsts, seconds, highests = arrays
    value, grad = load_before(values, at, end), grad * update.scale
    if update.decay:
        grad = fma(value, update.decay, grad)
    step = grad
    if not is_null(firsts):
        mean = fma(load_before(firsts, at, end), update.first_keep, grad * update.first_gain)
        store_before(firsts, at, end, mean)
        step = fma(grad, update.of_grad, mean * update.of_first) if update.of_grad else mean * update.of_first
    if not is_null(seconds):
        before = maximum(cast(update.second_floor, grad), load_before(seconds, at, end))
        square = fma(before, update.second_keep, grad * update.second_gain * grad)
        store_before(seconds, at, end, square)
        if not is_null(highests):
            highest = load_before(highests, at, end)
            square = where((highest > square) | (highest != highest), highest, square)
            store_before(highests, at, end, square)
        step = step / fma(sqrt(square), update.root_scale, update.eps)
    store_before(values, at, end, fma(step, -update.rate, value * update.shrink))


@inlined
def _update_row(update: Update, values: Pointer, second: Pointer, grads: Pointer, width: int) -> None:
    """With one number of state for the row."""
    run, total, scale = tiles.run_at(0, width), cast(0, grads), cast(update.scale, grads)
    for at in range(0, width, WIDTH):
        grad = load_before(grads, at, width) * scale
        if at + WIDTH > width:
            grad = tiles.padded(grad, run, at, 0.0)
        total = fma(grad, grad, total)
    before = update.second_floor if second[0] < update.second_floor else second[0]
    second[0] = update.second_keep * before + update.second_gain / width * first(tiles.sum_across(total, run))
    rate = cast(-update.rate / (update.root_scale * np.sqrt(second[0]) + update.eps), grads)
    for at in range(0, width, WIDTH):
        grad = load_before(grads, at, width) * scale
        store_before(values, at, width, fma(grad, rate, load_before(values, at, width) * update.shrink))


@for_usual_widths
def _update_rows(
    width: int, like: Pointer, update: Update, addresses: tuple[int, ...], rows: Pointer, count: int
) -> None:
    """By `_update_row`, at the addresses of the values, their state and their gradient."""
    (values, seconds, grads), itemsize = addresses, itemsize_of(like)
    row_bytes = width * itemsize
    for k in range(-AHEAD, count):
        if not is_null(rows) and k + AHEAD < count:
            tiles.prefetch_bytes(values + rows[k + AHEAD] * row_bytes, row_bytes)
            prefetch(seconds + rows[k + AHEAD] * itemsize)
        if k >= 0:
            row = k if is_null(rows) else rows[k]
            value, second = pointer_to(values + row * row_bytes, like), pointer_to(seconds + row * itemsize, like)
            _update_row(update, value, second, pointer_to(grads + k * row_bytes, like), width)


@kernel(
    types.void(tiles.array_type(types.float64, 1), *[real[:, ::1]] * 5, _ROWS)
    for real in (types.float32, types.float64)
)
def _optimize(
    c: NDArray[Any],
    value: NDArray[Any],
    grad: NDArray[Any],
    mean: NDArray[Any],
    square: NDArray[Any],
    highest: NDArray[Any],
    rows: NDArray[Any],
) -> None:
    update = Update(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9], c[10], c[11], c[12])
    at_start, width, is_whole = tiles.elements_of, value.shape[1], not len(rows)
    arrays, grads = (at_start(value), at_start(mean), at_start(square), at_start(highest)), at_start(grad)
    address_of, row_bytes = tiles.address_of, width * value.itemsize
    if square.size and square.shape[1] != width:
        addresses = address_of(value), address_of(square), address_of(grad)
        _update_rows(width, grads, update, addresses, at_start(rows), len(grad))
        if is_whole:
            grad[:] = 0
        return
    for k in range(len(grad)):
        row = k if is_whole else rows[k]
        if not is_whole:
            upcoming = rows[min(k + AHEAD, len(rows) - 1)] * row_bytes
            for address in address_of(value), address_of(mean), address_of(square):
                if address:
                    tiles.prefetch_bytes(address + upcoming, row_bytes)
        start, end = row * width, (row + 1) * width
        for at in range(0, width, WIDTH):
            _update_vector(update, arrays, load_before(grads, k * width + at, (k + 1) * width), start + at, end)
            if is_whole:
                store_before(grads, start + at, end, cast(0, grads))


@functools.lru_cache(maxsize=64)
def _coefficients(update: Update) -> NDArray[Any]:
    """Numba takes an array in a tenth of the time that it needs for a named tuple."""
    return np.array(update, np.float64)


def optimize(
    update: Update,
    *,
    value: NDArray[Any],
    grad: NDArray[Any],
    first: NDArray[Any] | None = None,
    second: NDArray[Any] | None = None,
    highest: NDArray[Any] | None = None,
    rows: NDArray[Any] = _NO_ROWS,
) -> None:
    none = _LEFT_OUT[value.itemsize]
    first, second = none if first is None else first, none if second is None else second
    _optimize(_coefficients(update), value, grad, first, second, none if highest is None else highest, rows)


@kernel([types.float64(tiles.array_type(real, 1)) for real in (types.float32, types.float64)])
def _squared_norm(source: NDArray[Any]) -> Any:
    values, length = tiles.elements_of(source), len(source)
    run, total = tiles.run_at(0, length), cast(0, np.float64)
    for at in range(0, length, WIDTH):
        value = cast(load_before(values, at, length), total)
        if at + WIDTH > length:
            value = tiles.padded(value, run, at, 0.0)
        total = fma(value, value, total)
    return first(tiles.sum_across(total, run))


def squared_norm(*, source: NDArray[Any], out: NDArray[Any]) -> None:
    out[0] = _squared_norm(source.reshape(-1))
