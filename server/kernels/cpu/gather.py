"""The CPU's gather-and-reduce: see `Backend.gather_reduce`."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from lossd.server.kernels.backend import arithmetic_type

from .compiler import kernel
from .simd import tiles
from .simd.lanes import (
    WIDTH,
    Lanes,
    Pointer,
    cast,
    compiled,
    fma,
    inlined,
    is_null,
    load,
    load_before,
    pointer_to,
    store,
    store_before,
    where,
)
from .simd.tiles import Operand, View

BLOCK = 32  # terms that are summed in the arithmetic type before the sum moves on in float64


class _Terms(NamedTuple):
    source: View
    width: int
    rows: Pointer
    factors: Pointer
    last: int
    tile: Pointer


@inlined
def _term(terms: _Terms, k: int) -> tuple[Pointer, Lanes]:
    """A term's row and its factor."""
    tiles.prefetch_row(terms.source, terms.rows[min(k + tiles.ROWS_AHEAD, terms.last)], terms.width)
    row = tiles.fetch(terms.source, tiles.run_at(terms.rows[k] * terms.width, terms.width), terms.tile)
    return row, cast(1.0 if is_null(terms.factors) else terms.factors[k], row)


@inlined
def _sum(terms: _Terms, start: int, end: int, total: Pointer) -> None:
    for k in range(start, end):
        row, factor = _term(terms, k)
        for at in range(0, terms.width, WIDTH):
            store(total, at, fma(load(row, at), factor, load(total, at)) if k > start else load(row, at) * factor)


@compiled
def _sum_in_blocks(terms: _Terms, start: int, end: int, total: Pointer, exact: Pointer) -> None:
    for block in range(start, end, BLOCK):
        _sum(terms, block, min(block + BLOCK, end), total)
        for at in range(0, terms.width, WIDTH):
            so_far = cast(load(total, at), exact) + (load(exact, at) if block > start else cast(0, exact))
            store(exact, at, so_far)
            store(total, at, cast(so_far, total))


@compiled
def _maximum(terms: _Terms, start: int, end: int, best: Pointer, winners: Pointer) -> None:
    for k in range(start, end):
        row, factor = _term(terms, k)
        for at in range(0, terms.width, WIDTH):
            value = load(row, at) * factor
            so_far = load(best, at) if k > start else value
            wins = (value > so_far) | ((value != value) & (so_far == so_far))
            store(best, at, where(wins, value, so_far))
            store(
                winners,
                at,
                where(wins, terms.rows[k], load(winners, at)) if k > start else cast(terms.rows[k], winners),
            )


@inlined
def _add(total: Pointer, row: Pointer, width: int) -> None:
    for at in range(0, width, WIDTH):
        store_before(row, at, width, load_before(row, at, width) + load(total, at))


def _signature(real: Any) -> Any:
    integers, reals = tiles.array_type(types.int64, 1), tiles.array_type(types.float64, 1)
    arguments = *[tiles.OPERAND_TYPE] * 2, *[integers] * 3, reals, reals, types.boolean, types.int64[:, ::1]
    return types.void(*arguments, tiles.array_type(real, 2), reals)


@kernel([_signature(types.float32), _signature(types.float64)])
def _gather_reduce(
    source: Operand,
    out: Operand,
    rows: NDArray[Any],
    lengths: NDArray[Any],
    places: NDArray[Any],
    factors: NDArray[Any],
    divisors: NDArray[Any],
    maximum: bool,
    winners: NDArray[Any],
    scratch: NDArray[Any],
    wide_scratch: NDArray[Any],
) -> None:
    width, target, tile = out[0].shape[1], tiles.flat_view_of(out), tiles.elements_of(scratch[0])
    terms = _Terms(
        tiles.flat_view_of(source),
        width,
        tiles.elements_of(rows),
        tiles.elements_of(factors),
        len(rows) - 1,
        tiles.elements_of(scratch[1]),
    )
    exact, best_rows = tiles.elements_of(wide_scratch), pointer_to(np.int64(wide_scratch.ctypes.data), rows)
    end = 0
    for segment in range(len(lengths)):
        start, end, run = end, end + lengths[segment], tiles.run_at(segment * width, width)
        total = tile if len(places) else tiles.stand_in(target, run, tile)
        if start == end:
            for at in range(0, width, WIDTH):
                store(total, at, cast(0, total))
        elif maximum:
            _maximum(terms, start, end, total, best_rows)
        elif end - start > BLOCK:
            _sum_in_blocks(terms, start, end, total, exact)
        else:
            _sum(terms, start, end, total)
        if len(divisors):
            for at in range(0, width, WIDTH):
                store(total, at, load(total, at) / divisors[segment])
        if len(places):
            tiles.prefetch_row(target, places[min(segment + tiles.ROWS_AHEAD, len(places) - 1)], width)
            _add(tile, pointer_to(target.address + places[segment] * width * target.itemsize, tile), width)
        else:
            tiles.deliver(target, run, tile)
        for column in range(winners.shape[1]):
            winners[segment, column] = best_rows[column] if start < end else -1


_NO_REALS, _NO_PLACES, _NO_WINNERS = np.empty(0), np.empty(0, np.int64), np.empty((0, 0), np.int64)


def gather_reduce(
    *,
    source: NDArray[Any],
    rows: NDArray[Any],
    lengths: NDArray[Any],
    out: NDArray[Any],
    factors: NDArray[Any] = _NO_REALS,
    divisors: NDArray[Any] = _NO_REALS,
    maximum: bool = False,
    winners: NDArray[Any] = _NO_WINNERS,
    places: NDArray[Any] = _NO_PLACES,
) -> None:
    matrices, length = (tiles.operand(source[..., None]), tiles.operand(out[..., None])), out.shape[1] + WIDTH
    scratch = np.empty((2, length), arithmetic_type(out.dtype)), np.empty(length)
    _gather_reduce(*matrices, rows, lengths, places, factors, divisors, maximum, winners, *scratch)
