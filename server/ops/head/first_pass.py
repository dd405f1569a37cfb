"""The first pass over a head's logits, which gives the loss and the hidden states' gradient.

Each span of classes is folded into a state for each row, and the spans' states merge exactly:

    peak    max z, or NaN               mass     Σ dense                moment  Σ exp(z − peak)·(z − peak)
    total   Σ exp(z − peak)             spread   Σ dense·(z − peak)     argmax  where the peak is
    picked  the label's z, or 0         pull     Σ dense·z′·matrix      sums    Σ exp(z − peak)·z′·matrix

Sums over z − peak keep their digits where all logits are large.
The first NaN wins `argmax` for good, and stands there as the complement of its class.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from lossd.protos.tensors import Array
from lossd.server.kernels import Backend, DeviceArray
from lossd.server.ops.core.declaration import Arrays
from lossd.server.ops.loss.reduction import weighted

from .tiles import Head, Span

_UNDER_THE_PEAK = "total", "moment", "sums"
_FROM_THE_PEAK = {"moment": "total", "spread": "mass"}  # sums over z − peak, and the sums of their weights


def blank_state(rows: int, width: int, real: np.dtype, wanted: Collection[str], *, is_dense: bool) -> dict[str, Array]:
    """With only the members that the wanted results need."""
    state = {"peak": np.full(rows, -np.inf, real), "total": np.zeros(rows), "picked": np.zeros(rows, real)}
    if is_dense:
        state |= {"mass": np.zeros(rows), "spread": np.zeros(rows)}
    if "entropy" in wanted:
        state["moment"] = np.zeros(rows)
    if "argmax" in wanted:
        state["argmax"] = np.zeros(rows, np.int64)
    if "grad_input" in wanted:
        state["sums"] = np.zeros((rows, width), real)
        if is_dense:
            state["pull"] = np.zeros((rows, width), real)
    return state


def _shift(xp: Any, peak: DeviceArray) -> DeviceArray:
    """What stands for the peak in z − peak."""
    return xp.where(peak > -np.inf, peak, 0)


def merge_state(state: Arrays, part: Arrays) -> None:
    """Add later classes to a state."""
    peak = np.maximum(state["peak"], part["peak"])
    shift = _shift(np, peak).astype(np.float64)
    for each in state, part:
        for name in _FROM_THE_PEAK.keys() & each.keys():
            each[name][...] += weighted(np, each[_FROM_THE_PEAK[name]], _shift(np, each["peak"]) - shift)
    old, new = np.exp(state["peak"] - shift), np.exp(part["peak"] - shift)
    for name, array in state.items():
        if name == "argmax":
            wins = (array >= 0) & ((part["peak"] > state["peak"]) | (part[name] < 0))
            array[wins] = part[name][wins]
        elif name in _UNDER_THE_PEAK:
            np.multiply(array.T, old.astype(array.dtype), array.T)
            array += (part[name].T * new.astype(array.dtype)).T
        elif name != "peak":
            array += part[name]
    state["peak"][...] = peak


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
    """Write each row's state over the span."""
    xp, peak = backend.xp, state["peak"]
    head = Head(backend, span, matrix, bias, hidden.dtype)
    for name, array in state.items():
        array[...] = -np.inf if name == "peak" else 0
    running = {name: state[name] for name in ("peak", "total", "picked", "sums") if name in state}
    is_plain = len(running) == len(state)

    for tile in head.tiles(hidden):
        first, logits, before = tile.classes.start, tile.logits, None if is_plain else peak.copy()
        total_before = state["total"].copy() if "moment" in state else None
        terms = head.factor_like(logits, over=is_plain)
        backend.softmax_terms(first, logits=logits, labels=labels, out=terms, **running)
        if "sums" in state:
            slopes = terms if tile.slope is None else head.as_factor(terms.astype(logits.dtype) * tile.slope)
            backend.matmul(slopes, tile.matrix, state["sums"], add=True)
        if is_plain:
            continue
        if "argmax" in state:
            _track_argmax(xp, state["argmax"], logits, first, has_risen=peak > before)
        shift = _shift(xp, peak)
        shifted, drop = logits - shift[:, None], _shift(xp, before).astype(np.float64) - shift
        if "moment" in state:
            state["moment"] += weighted(xp, total_before, drop)
            state["moment"] *= xp.exp(before - shift)
            state["moment"] += weighted(xp, xp.exp(shifted), shifted).sum(axis=1)
        if (dense := head.dense_part(tile, weight, probabilities)) is not None:
            state["spread"] += weighted(xp, state["mass"], drop)
            state["mass"] += dense.sum(axis=1, dtype=np.float64)
            has_zeros = weight is not None or probabilities is not None
            state["spread"] += (weighted(xp, dense, shifted) if has_zeros else dense * shifted).sum(axis=1)
            if "pull" in state:
                dense = head.as_factor(dense if tile.slope is None else dense * tile.slope)
                pull = xp.empty((len(dense), matrix.shape[1]), logits.dtype)
                backend.matmul(dense, tile.matrix, pull)
                state["pull"] += pull


def _track_argmax(xp: Any, so_far: DeviceArray, logits: DeviceArray, first: int, *, has_risen: DeviceArray) -> None:
    is_nan = xp.isnan(logits)
    has_nan = is_nan.any(axis=1)
    best = xp.where(has_nan, ~(xp.argmax(is_nan, axis=1) + first), xp.argmax(logits, axis=1) + first)
    so_far[...] = xp.where((so_far >= 0) & (has_nan | has_risen), best, so_far)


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
    """From the state over all classes. The factors are columns."""
    gradient = of_sums * sums - of_label * matrix[labels].astype(sums.dtype)
    grad[...] = (gradient if pull is None else gradient - of_pull * pull).astype(grad.dtype, copy=False)
