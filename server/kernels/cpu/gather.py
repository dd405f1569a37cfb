"""The CPU's gather-and-reduce: see `Backend.gather_reduce`."""

from typing import Any

import numpy as np
from numba import njit, types
from numpy.typing import NDArray

from . import tiles
from .lanes import WIDTH, cast, fma, load, prefetch, store, where
from .tiles import Operand

_AHEAD = 8  # terms whose rows are on their way from memory
_MOST_PREFETCHED = 512  # bytes of a row; the CPU's own prefetcher takes it from there

_INTEGERS, _REALS = tiles.array_type(types.int64, 1), tiles.array_type(types.float64, 1)
_ARGUMENTS = *[tiles.OPERAND_TYPE] * 2, _INTEGERS, _INTEGERS, _REALS, _REALS, types.boolean, types.int64[:, ::1]


@njit(types.void(*_ARGUMENTS, types.float64[:, ::1], types.int64[::1]), **tiles.KERNEL)
def _gather_reduce(
    source: Operand,
    out: Operand,
    rows: NDArray[Any],
    lengths: NDArray[Any],
    factors: NDArray[Any],
    divisors: NDArray[Any],
    maximum: bool,
    winners: NDArray[Any],
    scratch: NDArray[Any],
    best_rows: NDArray[Any],
) -> None:
    width, table, target = out[0].shape[1], tiles.flat_view_of(source), tiles.flat_view_of(out)
    term, total, best = tiles.elements_of(scratch[0]), tiles.elements_of(scratch[1]), tiles.elements_of(best_rows)
    row_bytes, end = width * table.itemsize, 0
    for segment in range(len(lengths)):
        start, end = end, end + lengths[segment]
        for at in range(0, width, WIDTH):
            store(total, at, cast(0, total))
            if maximum:
                store(best, at, cast(-1, best))
        for k in range(start, end):
            upcoming = table.address + rows[min(k + _AHEAD, len(rows) - 1)] * row_bytes
            for line in range(0, min(row_bytes + 63, _MOST_PREFETCHED), 64):
                prefetch(upcoming + line)
            tiles.read(table, tiles.run_at(rows[k] * width, width), term, 0.0)
            factor = factors[k] if len(factors) else 1.0
            for at in range(0, width, WIDTH):
                value, so_far = load(term, at), load(total, at)
                if maximum:
                    value = value * factor
                    wins = (value > so_far) | ((value != value) & (so_far == so_far)) | (load(best, at) < 0)
                    store(total, at, where(wins, value, so_far))
                    store(best, at, where(wins, rows[k], load(best, at)))
                else:
                    store(total, at, fma(value, factor, so_far) if k > start else value * factor)
        share = 1 / divisors[segment] if len(divisors) else 1.0
        tiles.write(target, tiles.run_at(segment * width, width), total, cast(share, total))
        for column in range(winners.shape[1]):
            winners[segment, column] = best[column]


_NO_REALS, _NO_WINNERS = np.empty(0), np.empty((0, 0), np.int64)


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
) -> None:
    matrices, length = (tiles.operand(source[..., None]), tiles.operand(out[..., None])), out.shape[1] + WIDTH
    scratch = np.empty((2, length)), np.empty(length, np.int64)
    _gather_reduce(*matrices, rows, lengths, factors, divisors, maximum, winners, *scratch)
