"""The CPU's products of vectors with picked rows: see `Backend.gather_dot`."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from .compiler import kernel
from .simd import tiles
from .simd.lanes import WIDTH, cast, first, fma, load
from .simd.tiles import Operand

_AHEAD = 16  # rows that are on their way from memory


def _signature(real: Any) -> Any:
    rows, matrix = tiles.array_type(types.int64, 2), real[:, ::1]
    return types.void(tiles.OPERAND_TYPE, rows, tiles.array_type(real, 2), matrix, matrix, matrix)


@kernel([_signature(types.float32), _signature(types.float64)])
def _gather_dot(
    source: Operand,
    rows: NDArray[Any],
    vectors: NDArray[Any],
    out: NDArray[Any],
    squares: NDArray[Any],
    scratch: NDArray[Any],
) -> None:
    (count, each), width, picks = rows.shape, vectors.shape[1], tiles.elements_of(rows)
    table, tile, whole = tiles.flat_view_of(source), tiles.elements_of(scratch[0]), tiles.run_at(0, width)
    for position in range(count):
        vector = tiles.fetch(tiles.real_view_of(vectors[position]), whole, tiles.elements_of(scratch[1]))
        for column in range(each):
            pick = position * each + column
            tiles.prefetch_row(table, picks[min(pick + _AHEAD, rows.size - 1)], width)
            row = tiles.fetch(table, tiles.run_at(picks[pick] * width, width), tile)
            dot = square = cast(0, tile)
            for at in range(0, width, WIDTH):
                elements = load(row, at)
                dot, square = fma(elements, load(vector, at), dot), fma(elements, elements, square)
            out[position, column] = first(tiles.sum_across(dot, whole))
            if len(squares):
                squares[position, column] = first(tiles.sum_across(square, whole))


def gather_dot(
    *,
    source: NDArray[Any],
    rows: NDArray[Any],
    vectors: NDArray[Any],
    out: NDArray[Any],
    squares: NDArray[Any] | None = None,
) -> None:
    scratch = np.empty((2, vectors.shape[1] + WIDTH), out.dtype)
    _gather_dot(tiles.operand(source[..., None]), rows, vectors, out, out[:0] if squares is None else squares, scratch)
