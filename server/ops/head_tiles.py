"""A head's logits, a tile at a time, and the two passes over them that its loss and gradients need.

With z, q and m as in `Backend.row_softmax`, q is split into the label's share and a dense part, which
smoothing and probabilities make. z′ is the slope of the soft cap.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..kernels import Backend, DeviceArray, SoftmaxOptions, arithmetic_type
from .conversions import converted
from .reduction import weighted

FEW_ROWS = 64  # below which reading the weights takes longer than multiplying by them


class Span(NamedTuple):
    """The classes that a slice works on."""

    classes: range
    softmax: SoftmaxOptions = SoftmaxOptions()
    adds: bool = False  # to the head's gradient, in place of writing it


class Tile(NamedTuple):
    classes: slice
    matrix: DeviceArray  # those rows of the head, as a factor
    logits: DeviceArray  # z
    slope: DeviceArray | None  # z′


def cuts(whole: range, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, whole.stop)) for start in whole[::step])


def factor_type(backend: Backend, hidden: np.dtype, matrix: np.dtype) -> np.dtype:
    return backend.factor_type(hidden) if hidden == matrix else arithmetic_type(hidden)


def aligned(length: int) -> int:
    """Rounded up to a multiple of 64, at which matrix products are fastest."""
    return max(1, -(-length // 64)) * 64


def tile_classes(backend: Backend, rows: int, width: int) -> int:
    """For few rows, a tile's weights must still be in cache for their second product."""
    return aligned(backend.tile_elements // max(1, rows if rows >= FEW_ROWS else max(rows, width)) - 63)


class Head:
    def __init__(
        self, backend: Backend, span: Span, matrix: DeviceArray, bias: DeviceArray | None, hidden: np.dtype
    ) -> None:
        self._backend, self._span, self._matrix, self._bias = backend, span, matrix, bias
        self._real, self._factor_type = arithmetic_type(hidden), factor_type(backend, hidden, matrix.dtype)

    def as_factor(self, array: DeviceArray) -> DeviceArray:
        return converted(self._backend, array, self._factor_type)

    def factor_like(self, logits: DeviceArray, *, over: bool) -> DeviceArray:
        """Where to put a factor that is made from logits: over them, if that is allowed and they have its type."""
        fits = over and logits.dtype == self._factor_type
        return logits if fits else self._backend.xp.empty(logits.shape, self._factor_type)

    def tiles(self, hidden: DeviceArray) -> Iterator[Tile]:
        """The span, for a few hundred rows at most."""
        hidden, step = self.as_factor(hidden), tile_classes(self._backend, *hidden.shape)
        return (self.tile(hidden, classes) for classes in cuts(self._span.classes, step))

    def tile(self, hidden: DeviceArray, classes: slice) -> Tile:
        xp, options, matrix = self._backend.xp, self._span.softmax, self.as_factor(self._matrix[classes])
        logits = xp.empty((len(hidden), len(matrix)), self._real)
        self._backend.matmul(hidden, matrix.T, logits)
        if self._bias is not None:
            logits += self._bias[classes].astype(self._real)
        if options.logit_scale != 1:
            logits *= options.logit_scale
        if not options.softcap:
            return Tile(classes, matrix, logits, None)
        ratio = xp.tanh(logits / options.softcap)
        return Tile(classes, matrix, xp.where(logits == -np.inf, logits, options.softcap * ratio), 1 - ratio * ratio)

    def dense_part(
        self, tile: Tile, weight: DeviceArray | None, probabilities: DeviceArray | None
    ) -> DeviceArray | None:
        """With one row if all have the same, and None if it is 0. `probabilities` are those of the span."""
        smoothing = self._span.softmax.smoothing
        if probabilities is None and not smoothing:
            return None
        part = self._backend.xp.full((1, len(tile.matrix)), smoothing / len(self._matrix), self._real)
        if probabilities is not None:
            part = part + (1 - smoothing) * probabilities[:, self.within(tile.classes)].astype(self._real)
        return part if weight is None else part * weight[tile.classes]

    def within(self, classes: slice) -> slice:
        return slice(classes.start - self._span.classes.start, classes.stop - self._span.classes.start)


def fold_span(
    backend: Backend,
    span: Span,
    *,
    hidden: DeviceArray,
    labels: DeviceArray,
    matrix: DeviceArray,
    bias: DeviceArray | None = None,
    weight: DeviceArray | None = None,
    probabilities: DeviceArray | None = None,
    **state: DeviceArray,
) -> None:
    """The first pass: each row's `state` over the span, of which the first three are always wanted.

    peak    max z                       mass     Σ dense                moment  Σ exp(z − peak)·z
    total   Σ exp(z − peak)             spread   Σ dense·z              argmax  where the peak is
    picked  the label's z, or 0         pull     Σ dense·z′·matrix      sums    Σ exp(z − peak)·z′·matrix

    The first NaN wins `argmax` for good, and stands there as the complement of its class.
    """
    xp, peak = backend.xp, state["peak"]
    head = Head(backend, span, matrix, bias, hidden.dtype)
    for name, array in state.items():
        array[...] = -np.inf if name == "peak" else 0
    running = {name: state[name] for name in ("peak", "total", "picked", "sums") if name in state}
    is_plain = len(running) == len(state)

    for tile in head.tiles(hidden):
        first, logits, before = tile.classes.start, tile.logits, None if is_plain else peak.copy()
        terms = head.factor_like(logits, over=is_plain)
        backend.softmax_terms(first, logits=logits, labels=labels, out=terms, **running)
        if "sums" in state:
            slopes = terms if tile.slope is None else head.as_factor(terms.astype(logits.dtype) * tile.slope)
            backend.matmul(slopes, tile.matrix, state["sums"], add=True)
        if is_plain:
            continue
        if "argmax" in state:
            so_far, is_nan = state["argmax"], xp.isnan(logits)
            has_nan = is_nan.any(axis=1)
            best = xp.where(has_nan, ~(xp.argmax(is_nan, axis=1) + first), xp.argmax(logits, axis=1) + first)
            so_far[...] = xp.where((so_far >= 0) & (has_nan | (peak > before)), best, so_far)
        # Sums over z − peak keep their digits where all logits are large.
        shift = xp.where(peak > -np.inf, peak, 0)
        shifted = logits - shift[:, None]
        if "moment" in state:
            terms = xp.exp(shifted)
            state["moment"] *= xp.exp(before - shift)
            state["moment"] += _sum_of_products(xp, terms, shifted, shift, may_be_infinite=True)
        if (dense := head.dense_part(tile, weight, probabilities)) is not None:
            state["mass"] += dense.sum(axis=1, dtype=np.float64)
            state["spread"] += _sum_of_products(xp, dense, shifted, shift, may_be_infinite=bias is not None)
            if "pull" in state:
                dense = head.as_factor(dense if tile.slope is None else dense * tile.slope)
                pull = xp.empty((len(dense), matrix.shape[1]), logits.dtype)
                backend.matmul(dense, tile.matrix, pull)
                state["pull"] += pull


def _sum_of_products(
    xp: DeviceArray, weights: DeviceArray, shifted: DeviceArray, shift: DeviceArray, *, may_be_infinite: bool
) -> DeviceArray:
    """Σ weights·(shifted + shift) for each row, in float64."""
    products = weighted(xp, weights, shifted) if may_be_infinite else weights * shifted
    return products.sum(axis=1) + weights.sum(axis=1, dtype=np.float64) * shift


def hidden_gradient(
    backend: Backend,
    options: None,
    *,
    matrix: DeviceArray,
    labels: DeviceArray,
    sums: DeviceArray,
    of_sums: DeviceArray,
    of_label: DeviceArray,
    grad: DeviceArray,
    pull: DeviceArray | None = None,
    of_pull: DeviceArray | None = None,
) -> None:
    """Ends the first pass. The factors are columns."""
    gradient = of_sums * sums - of_label * matrix[labels].astype(sums.dtype)
    grad[...] = (gradient if pull is None else gradient - of_pull * pull).astype(grad.dtype, copy=False)


def head_gradient(
    backend: Backend,
    span: Span,
    *,
    hidden: DeviceArray,
    labels: DeviceArray,
    terms: DeviceArray,
    matrix: DeviceArray,
    bias: DeviceArray | None = None,
    weight: DeviceArray | None = None,
    probabilities: DeviceArray | None = None,
    **grads: DeviceArray,
) -> None:
    """The second pass: the span's part of `grad_matrix`, `grad_bias` and `grad_probabilities`, over all rows.

    The rows of `terms` are each position's shift, lse − shift, scale, and the factors of exp(z − shift) and
    of its label in d loss / d z.
    """
    xp, options, real = backend.xp, span.softmax, terms.dtype
    head = Head(backend, span, matrix, bias, hidden.dtype)
    for classes in cuts(span.classes, backend.tile_rows):
        columns, size = head.within(classes), classes.stop - classes.start
        sums = {"grad_matrix": xp.zeros((size, matrix.shape[1]), real), "grad_bias": xp.zeros(size, real)}
        for rows in cuts(range(len(hidden)), backend.tile_elements // size):
            states, (shift, rest, scale, factor, share) = head.as_factor(hidden[rows]), terms[:, rows]
            tile = head.tile(states, classes)
            if "grad_probabilities" in grads:
                of_log = -(1 - options.smoothing) * scale[:, None] * (1 if weight is None else weight[classes])
                part = weighted(xp, of_log, tile.logits - shift[:, None] - rest[:, None])
                grads["grad_probabilities"][rows, columns] = part.astype(grads["grad_probabilities"].dtype)

            dense = head.dense_part(tile, weight, None if probabilities is None else probabilities[rows])
            is_plain = dense is None and tile.slope is None and options.logit_scale == 1 and "grad_bias" not in grads
            slopes = head.factor_like(tile.logits, over=True) if is_plain else tile.logits
            backend.softmax_gradient(
                classes.start,
                logits=tile.logits,
                labels=labels[rows],
                shift=shift,
                factor=factor,
                share=share,
                out=slopes,
            )
            if dense is not None:
                slopes -= scale[:, None] * dense
            if tile.slope is not None:
                slopes *= tile.slope
            if options.logit_scale != 1:
                slopes *= options.logit_scale
            if "grad_bias" in grads:
                sums["grad_bias"] += slopes.sum(axis=0)
            if "grad_matrix" in grads:
                backend.matmul(head.as_factor(slopes).T, states, sums["grad_matrix"], add=rows.start > 0)

        for name in sums.keys() & grads.keys():
            part = sums[name].astype(grads[name].dtype, copy=False)
            if span.adds:
                grads[name][columns] += part
            else:
                grads[name][columns] = part
