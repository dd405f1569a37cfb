"""The CPU's softmax over a tile of classes: see `Backend.softmax_terms` and `Backend.softmax_gradient`."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from .compiler import kernel
from .simd import tiles
from .simd.elementary import exp
from .simd.lanes import WIDTH, cast, first, load_before, maximum, some, store_before, where


def _terms_signature(real: Any) -> Any:
    matrix, vector = real[:, ::1], real[::1]
    return types.void(
        types.int64, matrix, tiles.array_type(types.int64, 1), vector, types.float64[::1], vector, matrix, matrix
    )


@kernel([_terms_signature(types.float32), _terms_signature(types.float64)])
def _softmax_terms(
    first_class: int,
    logits: NDArray[Any],
    labels: NDArray[Any],
    max: NDArray[Any],
    sum_exp: NDArray[Any],
    target_logit: NDArray[Any],
    out: NDArray[Any],
    sum_exp_row: NDArray[Any],
) -> None:
    rows, classes = logits.shape
    run = tiles.run_at(0, classes)
    for row in range(rows):
        source, target = tiles.elements_of(logits[row]), tiles.elements_of(out[row])
        if first_class <= labels[row] < first_class + classes:
            target_logit[row] = source[labels[row] - first_class]
        highest = nans = cast(max[row], source)
        for at in range(0, classes, WIDTH):
            logit = load_before(source, at, classes)
            highest, nans = maximum(logit, highest), where(logit != logit, logit, nans)
        highest = tiles.maximum_across(highest, run)
        if some(nans != nans):
            max[row] = np.nan
        elif first(highest) > max[row]:
            shrink = first(exp(max[row] - highest))
            max[row] = first(highest)
            sum_exp[row] *= shrink
            for column in range(sum_exp_row.shape[1]):
                sum_exp_row[row, column] *= shrink

        shift, added = max[row] if max[row] > -np.inf else 0, cast(0, source)
        for at in range(0, classes, WIDTH):
            terms = exp(load_before(source, at, classes) - shift)
            store_before(target, at, classes, terms)
            added += terms if at + WIDTH <= classes else tiles.padded(terms, run, at, 0.0)
        sum_exp[row] += first(tiles.sum_across(added, run))


def _gradient_signature(real: Any) -> Any:
    matrix, vector = real[:, ::1], tiles.array_type(real, 1)
    return types.void(types.int64, matrix, tiles.array_type(types.int64, 1), vector, vector, vector, matrix)


@kernel([_gradient_signature(types.float32), _gradient_signature(types.float64)])
def softmax_gradient(
    first_class: int,
    logits: NDArray[Any],
    labels: NDArray[Any],
    shift: NDArray[Any],
    factor: NDArray[Any],
    target_weight: NDArray[Any],
    out: NDArray[Any],
) -> None:
    rows, classes = logits.shape
    for row in range(rows):
        source, target = tiles.elements_of(logits[row]), tiles.elements_of(out[row])
        row_shift, row_factor = cast(shift[row], source), cast(factor[row], source)
        for at in range(0, classes, WIDTH):
            store_before(target, at, classes, row_factor * exp(load_before(source, at, classes) - row_shift))
        if first_class <= labels[row] < first_class + classes:
            out[row, labels[row] - first_class] -= target_weight[row]


def softmax_terms(
    first_class: int, *, logits: NDArray[Any], sum_exp_row: NDArray[Any] | None = None, **arrays: Any
) -> None:
    _softmax_terms(
        first_class, logits, sum_exp_row=logits[:, :0].copy() if sum_exp_row is None else sum_exp_row, **arrays
    )
